"""Takes the `compare` of an export through the usual stages, and adds the submodules to its report."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from onnxcheck.align.signature import Rejected, Signature
from onnxcheck.align.store import Store
from onnxcheck.backends.pair import Pair
from onnxcheck.findings import Note, Report
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.export.original import ModuleOriginal
from onnxcheck.jobs.compare.export.results import ExportResults
from onnxcheck.jobs.compare.export.searched import ExportSearch
from onnxcheck.jobs.compare.remedy import float_name
from onnxcheck.jobs.compare.runner import CompareRunner
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.plan import StepPlan
from onnxcheck.judge.verdict import Gap
from onnxcheck.search.space import InputSpace


class ExportRunner(CompareRunner):
    """One `compare` of a file with its module. `guessed` are the inputs that their names did not tell apart."""

    _results: ExportResults

    def __init__(
        self,
        original: ModuleOriginal,
        converted: Loaded,
        guessed: Sequence[str],
        pair: Pair,
        settings: Settings,
        steps: StepPlan | None,
    ) -> None:
        self._module, self._guessed = original, guessed
        signature = Signature(original.loaded.model.graph, converted.model.graph, {})
        super().__init__(original, converted, signature, original.goal, pair, settings, steps)

    def rehearse(self, example: Sample) -> None:
        """Aligns the example without judging it, so that other inputs have its pairs and its ops to go by."""
        with Store() as store, suppress(Rejected):
            self._comparison.align(example, store)

    def _new_results(self, ledger: Ledger) -> ExportResults:
        return ExportResults(self._module, ledger)

    def _new_search(self, samples: Sequence[Sample], space: InputSpace) -> ExportSearch:
        coverage = Coverage([None, self._converted], space)
        return ExportSearch(self._comparison, self._results, samples, coverage, self._ledger)

    def _name_options(self) -> list[str]:
        return [word for was, now in self._module.names.items() for word in ("--map", f"{was}={now}")]

    def _report(self, samples: Sequence[Sample], started: float) -> Report:
        tree = self._results.tree
        modules = tree.results(self._results.findings())
        for note in filter(None, [*self._interface_notes(), tree.note()]):
            self._ledger.note(note)
        for gap in filter(None, [self._unpaired_outputs(), tree.gap(modules)]):
            self._ledger.leave_out(gap)
        report = super()._report(samples, started)
        report.modules, report.versions["pytorch"] = modules, {"torch": self._module.module.version}
        report.nodes = [replace(x, module=tree.modules_of_nodes.get(x.name)) for x in report.nodes]
        if remedy := report.remedy:
            kept = (
                module for name, module in tree.modules_of_nodes.items() if float_name(name) in remedy.nodes
            )
            report.remedy = replace(remedy, modules=list(dict.fromkeys(kept)))
        return report

    def _interface_notes(self) -> Iterator[Note]:
        module = self._module
        if self._guessed:
            pairs = ", ".join(f"{module.leaves[name]}={name}" for name in self._guessed)
            yield Note(
                kind="signature",
                message=f"inputs were matched by order and value: {pairs}; --map says otherwise",
            )
        if lacking := [name for name in module.returned if name not in module.outputs.values()]:
            yield Note(kind="interface", message=f"the file has no output for the module's {listed(lacking)}")

    def _unpaired_outputs(self) -> Gap | None:
        """Names the file's outputs that the module does not return. A pass needs none that --outputs asks for."""
        outputs, asked = list(map(name_of, self._converted.model.graph.outputs)), self._goal.outputs
        if not self._module.outputs or not (left := [x for x in asked if x not in self._module.outputs]):
            return None
        step = "pair it with --map, or have the module return it" if len(asked) < len(outputs) else None
        return Gap(f"the output {listed(left)}, which matches nothing that the module returns", step)
