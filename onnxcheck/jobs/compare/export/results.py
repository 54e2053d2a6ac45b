"""Gathers the findings of an export by submodule. The same fault in repeated layers is one finding."""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from onnxcheck import thresholds
from onnxcheck.align.alignment import Alignment, Site
from onnxcheck.align.control_flow import own_name
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.findings import Finding, SiteResult
from onnxcheck.graph.region import subgraphs
from onnxcheck.graph.traced import common_parent
from onnxcheck.jobs.compare.export.original import ModuleOriginal
from onnxcheck.jobs.compare.export.tree import ModuleTree
from onnxcheck.jobs.compare.results import SiteResults
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.judge.judgement import Judgement
from onnxcheck.localize.export.blame import TRAINING, WrongSite
from onnxcheck.localize.export.scope import Blame, module_of, own_nodes, own_ops
from onnxcheck.localize.export.weights import OTHER_CHECKPOINT, UNRELATED, WEIGHTS
from onnxcheck.report.words import span


class ExportResults(SiteResults):
    """The findings and the ranking so far, under the file's node names and the module's submodules."""

    def __init__(self, original: ModuleOriginal, ledger: Ledger) -> None:
        super().__init__(original.loaded, ledger)
        self._module, self.tree = original, ModuleTree(original.module.submodules)
        self._blames: dict[Site, Blame] = {}  # of the current sample

    def for_one_sample(self, ledger: Ledger) -> "ExportResults":
        """Returns empty results that know whose work each node does."""
        results = ExportResults(self._module, ledger)
        results.tree.modules_of_nodes |= self.tree.modules_of_nodes
        return results

    def add_sample(self, alignment: Alignment, judged: Sequence[JudgedSite], sample: int) -> None:
        """Takes the judged sites of one sample."""
        assert isinstance(alignment.original, ModuleTrace)
        self.tree.add_sample(alignment.original, alignment, judged)
        for each in judged:  # the body of a loop has no sites of its own
            bodies = (graph for node in each.site.converted.nodes for graph in subgraphs(node))
            self._ledger.record([own_name(x) for graph in bodies for x in graph.all_nodes()], each.judgement)
        super().add_sample(alignment, judged, sample)
        self._blames.clear()

    def findings(self) -> list[Finding]:
        """Returns the findings, each with its submodule. Many submodules with other weights make one."""
        findings = super().findings()
        of_weights = {
            key: x for key, x in self._findings.items() if isinstance(key, tuple) and key[0] == WEIGHTS
        }
        is_throughout = any(OTHER_CHECKPOINT in key for key in of_weights)
        are_many = (
            len({name for x in of_weights.values() for name in x.modules})
            > thresholds.EXPORT_MAX_WEIGHT_FINDINGS
        )
        have_one_cause = len(of_weights) == 1 and not any(UNRELATED in key for key in of_weights)
        if is_throughout or (are_many and not have_one_cause):
            others = (x for x in findings if x not in of_weights.values())
            findings = [_other_checkpoint(list(of_weights.values())), *others]
        return list(map(self._described, findings))

    def ranking(self) -> list[SiteResult]:
        """Returns the sites by falling impact, each with its submodule."""
        return [replace(x, module=self.tree.module_of_nodes(x.nodes[-1:])) for x in super().ranking()]

    def _skip_the_rest(self, alignment: Alignment) -> None:
        ran = filter(None, map(own_name, alignment.converted.graph.order))
        left = [name for name in ran if not self._ledger.has_run(name)]
        self._ledger.mark(left, "skipped", "no output that the module returns needs it")

    def _add_failure(self, alignment: Alignment, judged: JudgedSite, sample: int) -> None:
        culprits, blame = self._culprits(alignment, judged), self._blame(alignment, judged)
        self._ledger.mark(culprits, "fail")
        self._ledger.mark(judged.site.node_names, "skipped", "a node of its site has a finding")
        key = self._key(blame, judged.judgement)
        key = next((known for known, x in self._findings.items() if blame.module in x.modules), key)
        if (first := self._findings.get(key)) is None:
            self._findings[key] = self._site_finding(alignment, judged, sample)
        elif culprits not in first.places and not judged.judgement.broken_at:
            self._findings[key] = replace(
                first,
                nodes=list(dict.fromkeys(first.nodes + culprits)),
                places=[*first.places, culprits],
                modules=[*first.modules, blame.module],
            )

    def _key(self, blame: Blame, judgement: Judgement) -> Hashable:
        """Returns what the findings share that are one fault."""
        if judgement.broken_at or judgement.of_the_backend:
            return judgement.of_the_backend and judgement.cause
        return (
            blame.theme if TRAINING in blame.theme[:1] else (*blame.theme, self.tree.submodules[blame.module])
        )

    def _culprits(self, alignment: Alignment, judged: JudgedSite) -> list[str]:
        nodes = self._blame(alignment, judged).nodes or own_nodes(judged.site)
        return list(dict.fromkeys(map(own_name, nodes)))

    def _site_finding(self, alignment: Alignment, judged: JudgedSite, sample: int) -> Finding:
        finding, blame = super()._site_finding(alignment, judged, sample), self._blame(alignment, judged)
        cause = (
            finding.cause if judged.judgement.broken_at and finding.cause else blame.cause or finding.cause
        )
        remarks = [f"the file has no tensor between {span(blame.spans)}, so it may lie in any"] * bool(
            blame.spans
        )
        if finding.cause and blame.cause and not judged.judgement.in_a_constant:
            remarks.append(blame.cause if judged.judgement.broken_at else finding.cause)
        remarks += finding.remarks
        return replace(finding, module=blame.module, modules=[blame.module], cause=cause, remarks=remarks)

    def _blame(self, alignment: Alignment, judged: JudgedSite) -> Blame:
        if judged.site not in self._blames:
            self._blames[judged.site] = self._new_blame(alignment, judged.site, judged.judgement)
        return self._blames[judged.site]

    def _new_blame(self, alignment: Alignment, site: Site, judgement: Judgement) -> Blame:
        """Looks for a cause in the export, unless the judge has found one in a type or in the backend."""
        assert isinstance(alignment.original, ModuleTrace) and self._module.history
        wrong = WrongSite(alignment.original, alignment, site, self._module.history, self.tree.submodules)
        if site.failure:
            return wrong.blame_breakdown(judgement.broken_at)
        if judgement.cause and not judgement.whatever_the_type:
            return Blame(module_of(own_ops(alignment, site.original)), "", ("judged", judgement.cause))
        return wrong.blame()

    def _described(self, finding: Finding) -> Finding:
        """Adds what is known of a finding's submodule. That of a whole-model finding follows from its nodes."""
        modules = finding.modules or [self.tree.module_of_nodes(place) for place in finding.places] or [""]
        name = modules[0] if finding.module is None else finding.module
        class_name, file, line, _ = self.tree.submodules[name]
        return replace(
            finding, module=name, modules=modules, module_class=class_name, module_file=file, module_line=line
        )


def _other_checkpoint(findings: Sequence[Finding]) -> Finding:
    modules = [name for finding in findings for name in finding.modules]
    return replace(
        findings[0],
        module=common_parent(modules),
        modules=modules,
        nodes=list(dict.fromkeys(name for finding in findings for name in finding.nodes)),
        places=[place for finding in findings for place in finding.places],
        cause=OTHER_CHECKPOINT,
    )
