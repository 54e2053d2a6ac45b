"""Keeps what is known of each submodule, and whose work each node of the file does."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from onnxcheck.align.alignment import Alignment
from onnxcheck.align.export.trace import ModuleTrace
from onnxcheck.findings import Finding, ModuleResult, Note, Status
from onnxcheck.graph.traced import common_parent, owner_of, traced_call
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.ledger import gravest
from onnxcheck.judge.verdict import Gap
from onnxcheck.localize.export.scope import module_of, own_ops
from onnxcheck.numerics.distance import finite_or_none
from onnxcheck.report.words import count

if TYPE_CHECKING:
    from onnxcheck.pytorch.module import Submodule

_SHOWN = 3


class ModuleTree:
    """The submodules, over the samples of one job. They go by their names in `named_modules()`."""

    def __init__(self, submodules: Mapping[str, "Submodule"]) -> None:
        self.submodules = submodules
        self.modules_of_nodes: dict[str, str] = {}
        self._statuses: dict[str, Status] = {}  # of their own ops
        self._errors: dict[str, float] = {}
        self._paired: set[str] = set()
        self._returned: set[str] = set()  # those whose result an output needs

    def add_sample(self, trace: ModuleTrace, alignment: Alignment, judged: Sequence[JudgedSite]) -> None:
        """Takes the sites of one sample."""
        for each in judged:
            site, module = each.site, module_of(own_ops(alignment, each.site.original))
            for name in site.node_names:
                self.modules_of_nodes.setdefault(name, module)
            self._errors[module] = max(self._errors.get(module, 0.0), site.error)
            owners = {owner for value in site.original.constants if (owner := owner_of(value)) is not None}
            self._mark(owners | {traced_call(node).module for node in site.original.nodes}, _status(each))
        paired = {twin.original for twin in alignment.twins.values()}
        needed = paired | {x for each in judged for node in each.site.original.nodes for x in node.outputs}
        self._paired |= {name for name, made in trace.results.items() if not paired.isdisjoint(made)}
        self._returned |= {name for name, made in trace.results.items() if not needed.isdisjoint(made)}

    def module_of_nodes(self, nodes: Iterable[str]) -> str:
        """Returns the innermost submodule that these nodes all work for."""
        return common_parent(self.modules_of_nodes[name] for name in nodes if name in self.modules_of_nodes)

    def results(self, findings: Sequence[Finding]) -> list[ModuleResult]:
        """Returns the tree. A parent has the gravest status of its own ops and its children."""
        statuses: dict[str, Status] = dict.fromkeys(self._returned, "pass")
        statuses |= self._statuses
        statuses |= {name: "fail" for finding in findings for name in finding.modules}
        for name, status in list(statuses.items()):
            for parent in _parents(name):
                statuses[parent] = gravest([status, statuses.get(parent, status)])
        unpaired = set(self._unpaired())
        return [
            ModuleResult(
                name=name,
                class_name=submodule.class_name,
                status=statuses.get(name, "unreached"),
                paired=name not in unpaired,
                local_error=finite_or_none(self._errors[name]) if name in self._errors else None,
            )
            for name, submodule in self.submodules.items()
        ]

    def note(self) -> Note | None:
        """Says which submodules could not be paired."""
        if not (names := self._unpaired()):
            return None
        what = f"the file has no tensor for the result of {count(len(names), 'submodule')}"
        return Note(kind="unpaired", message=f"{what}, checked only with the ops around them: {_some(names)}")

    def gap(self, results: Sequence[ModuleResult]) -> Gap | None:
        """Names the outermost submodules with weights that did not run, or that no output of the file needs."""
        unreached = {each.name for each in results if each.status == "unreached"}
        outermost = [
            x.name for x in results if x.name in unreached and unreached.isdisjoint(_parents(x.name))
        ]
        outermost = [name for name in outermost if self.submodules[name].has_weights]
        return (
            Gap(f"submodules with no part in the file's outputs ({_some(outermost)})")
            if any(outermost)
            else None
        )

    def _unpaired(self) -> list[str]:
        worked = {parent for name in self._statuses for parent in (name, *_parents(name))}
        return [x for x in self.submodules if x in worked and x in self._returned and x not in self._paired]

    def _mark(self, modules: Iterable[str], status: Status) -> None:
        for name in modules:
            self._statuses[name] = gravest([status, self._statuses.get(name, status)])


def _status(judged: JudgedSite) -> Status:
    """Returns the status of the submodules in a site. Which of them has failed, only the finding says."""
    judgement = judged.judgement
    if judgement.status == "fail" or judgement.status == "refused":
        return "pass" if judgement.provisional else "unjudged"
    return "fallback" if judgement.fallback else judgement.status


def _parents(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + ", ..." * (len(names) > _SHOWN)
