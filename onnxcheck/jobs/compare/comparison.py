"""Holds what one `compare` sets against each other, for the stages that each take it through a sample."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import onnx_ir as ir

from onnxcheck.align.pairing import Pairing
from onnxcheck.align.signature import Rejected, Signature
from onnxcheck.align.store import Store
from onnxcheck.align.twins import retyped_twin
from onnxcheck.backends.outcome import Failure
from onnxcheck.backends.pair import Pair
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.samples import Sample
from onnxcheck.jobs.compare.goal import Goal
from onnxcheck.jobs.compare.original import Original
from onnxcheck.jobs.compare.sample import AlignedSample, Aligner
from onnxcheck.jobs.compare.sites import JudgedSite
from onnxcheck.jobs.compare.whole_model import WholeModelStage
from onnxcheck.jobs.settings import Settings
from onnxcheck.jobs.steps.sides import Stepper, stepping
from onnxcheck.judge.judgement import Policy
from onnxcheck.judge.races import RaceSearch
from onnxcheck.judge.sites.site import SiteJudge
from onnxcheck.search.space import Feeds


@dataclass(frozen=True)
class Comparison:
    """The original and the converted model, their backends, and how they are judged."""

    original: Original
    converted: Loaded
    signature: Signature
    goal: Goal
    pair: Pair
    policy: Policy
    races: RaceSearch
    settings: Settings

    @property
    def models(self) -> tuple[Loaded, Loaded]:
        """The graphs of both."""
        return self.original.loaded, self.converted

    def align(
        self, sample: Sample, store: Store, pairing: Pairing | None = None
    ) -> tuple[AlignedSample, SiteJudge]:
        """Aligns the models as `Aligner` does. The judge that comes with it remembers what that has asked."""
        judge = SiteJudge(self.policy)
        aligner = Aligner(
            self.original, self.converted, self.signature, self.pair, store, judge.same_function, pairing
        )
        return aligner.align(sample, self.goal), judge

    @contextmanager
    def stepping_converted(self, first: Sample) -> Iterator[Stepper]:
        """Yields the converted model on the candidate, with the original's names and types."""
        outputs = self._paired_outputs(first)

        def step(feeds: Feeds) -> Feeds | Failure:
            try:
                got = run(self.signature.encoded(feeds))
            except Rejected as rejected:
                return Failure("error", str(rejected))
            if isinstance(got, Failure):
                return got
            originals = {name_of(value): value for value in self.signature.original.outputs}
            return {
                name: retyped_twin(originals[name], value).view.decode(got[name_of(value)])
                for name, value in outputs.items()
            }

        with stepping(self.converted, self.pair.candidate) as run:
            yield step

    def _paired_outputs(self, sample: Sample) -> dict[str, ir.Value]:
        """Returns the converted outputs by the original's names. Values tell apart those that names do not."""
        outputs = dict(self.signature.outputs)
        if sum(name in self.signature.guessed for name in outputs) > 1:
            by_name = {name_of(value): value for value in outputs.values()}
            with Store() as store, suppress(Rejected):
                outputs |= {name: by_name[x.name] for name, x in self.align(sample, store)[0].outputs.items()}
        return outputs

    def whole_models(self, aligned: AlignedSample, judged: Sequence[JudgedSite]) -> WholeModelStage:
        """Returns the stage that runs both models uncut on a sample."""
        return WholeModelStage(
            self.original, self.converted, aligned, judged, self.pair, self.policy, self.settings, self.races
        )
