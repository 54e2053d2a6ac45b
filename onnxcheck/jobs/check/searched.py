"""Checks the samples that a search adds, and keeps from each only what holds beyond its own inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import Region
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.check.host import Host, HostError
from onnxcheck.jobs.check.regions import Refused, RegionChecker, Stop
from onnxcheck.jobs.check.sample_run import SampleRun
from onnxcheck.jobs.check.suspects import Suspects
from onnxcheck.jobs.check.whole_model import WholeModelStage
from onnxcheck.jobs.coverage import Coverage
from onnxcheck.jobs.ledger import Ledger
from onnxcheck.jobs.searching import SearchStage
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.searched import range_left_by_region, stands_for_whole_model
from onnxcheck.search.aims import Aim, aims_at_edges
from onnxcheck.search.trial import Trial


class CheckSearch(SearchStage):
    """The search of one `check`. What it finds joins the suspects of `checker`."""

    def __init__(
        self,
        loaded: Loaded,
        host: Host,
        checker: RegionChecker,
        samples: Sequence[Sample],
        coverage: Coverage,
        settings: Settings,
    ) -> None:
        super().__init__(samples, coverage, checker.ledger, settings)
        self._loaded, self._host, self._checker = loaded, host, checker
        self._pair, self._policy, self._suspects = checker.pair, checker.policy, checker.suspects

    def go_on(self) -> None:
        """Searches on from the job's samples, and records what is still not reached."""
        for sample in self.samples if self._coverage.space.has_free_axes else ():
            self._coverage.add_sizes(sample.feeds)
        self._add_ways()
        if self._settings.search:
            from onnxcheck.search.scout import Side

            self.run([Side(self._loaded, self._pair.reference), Side(self._loaded, self._pair.candidate)])
        self._coverage.record_in(self._ledger)

    def aims(self) -> list[Aim]:
        """Returns the branches that never ran, and both sides of each bound and threshold."""
        return [*self._coverage.aims(), *self._edges]

    def _has_faults(self) -> bool:
        """Tells whether any region is a suspect."""
        return bool(self._suspects)

    @cached_property
    def _edges(self) -> list[Aim]:
        return aims_at_edges(self._loaded.model)

    def _judge(self, trial: Trial, number: int, met: Sequence[Aim], gap: float) -> bool:
        ledger, suspects = Ledger(self._loaded), Suspects()
        run = SampleRun(number, self.samples[number])
        checker = replace(self._checker, ledger=ledger, suspects=suspects)
        try:
            run.outputs = checker.check(run, self._host, keep=True)
        except (Refused, HostError):  # the reference took the whole model, but these inputs are not valid
            return False
        except Stop:
            pass
        self._suspects.adopt(suspects, self._faulty(suspects, trial))
        self._ledger.adopt(ledger)
        self._add_ways()
        if run.outputs is not None and not (suspects or self._suspects):
            self._judge_whole_model(run, trial)
        return bool(suspects or self._suspects)

    def _faulty(self, suspects: Suspects, trial: Trial) -> set[Region]:
        """Returns the suspects' regions, but for those in which only a type's range was left."""
        faulty = set()
        for suspect in suspects.all():
            inputs = (suspect.inputs or {}).values()
            if type_name := range_left_by_region(inputs, suspect.symptom, self._policy, trial.strain):
                self._left_range(type_name, trial, suspect.region.node_names)
            else:
                faulty.add(suspect.region)
        return faulty

    def _judge_whole_model(self, run: SampleRun, trial: Trial) -> None:
        stage = WholeModelStage(self._loaded, self._host, self._pair, self._policy, self._settings, [])
        for suspect in stage.run([run]).suspects:
            if stands_for_whole_model(suspect.symptom, trial.strain):
                self._suspects.add(suspect)

    def _add_ways(self) -> None:
        """Takes the ways in which a step has run, and those that have no step to run."""
        if not self._coverage.untaken:
            return
        stepped = {name for step in self._host.plan.steps for name in step.region.node_names}
        failed = {name for suspect in self._suspects.all() for name in suspect.region.node_names}
        for way, node in list(self._coverage.untaken.items()):
            inside = stepped.intersection(self._coverage.nodes_in(way, node))
            if not inside or inside & failed or any(map(self._ledger.has_run, inside)):
                self._coverage.add_ways([way])
