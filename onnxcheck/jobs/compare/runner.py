"""One comparison of two models, from their samples to the report."""

import math
import time
from collections.abc import Sequence

import numpy as np

from onnxcheck.align.narrowing import types_in
from onnxcheck.align.refine import drift
from onnxcheck.align.signature import Signature
from onnxcheck.align.store import Store
from onnxcheck.align.walk import Site, Walk
from onnxcheck.backends.base import Value
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.worker import Failure
from onnxcheck.errors import Interrupted
from onnxcheck.findings import Note, OutputError, Remedy, Report, Symptom
from onnxcheck.graph.load import Loaded
from onnxcheck.inputs.samples import Sample
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.goal import Goal
from onnxcheck.jobs.compare.impact import Impacts
from onnxcheck.jobs.compare.remedy import Hybrid, Names, find_remedy, names_to_keep, vetted
from onnxcheck.jobs.compare.results import Tally, node_names
from onnxcheck.jobs.compare.sample import Aligned, align_sample
from onnxcheck.jobs.results import versions
from onnxcheck.jobs.settings import Settings
from onnxcheck.judge.region import policy_for
from onnxcheck.judge.screen import rounds
from onnxcheck.judge.site import Ruling, is_reduced, rule, rule_reduced
from onnxcheck.numerics.distance import distance, pairs
from onnxcheck.numerics.dtypes import is_float
from onnxcheck.report.words import count

_MOST_IMPACTS = 256  # each takes up to one run of the model
_GROSS = 1e-2  # a relative error that float32 rounding does not add up to
_LARGE = 0.25  # one that is worth a word, even where the narrower types explain it


class Comparison:
    def __init__(
        self,
        original: Loaded,
        converted: Loaded,
        signature: Signature,
        goal: Goal,
        pair: Pair,
        settings: Settings,
    ) -> None:
        self.original, self.converted, self.signature = original, converted, signature
        self.goal, self.pair, self.settings = goal, pair, settings
        self.policy = policy_for(pair, settings.atol, settings.rtol)
        self.tally = Tally(original)
        self._errors: dict[str, float] = {}  # of each output, at worst
        self._hybrids: list[tuple[float, Hybrid]] = []
        self._impacts: dict[Names, float] = {}
        self._remedy: Remedy | None = None

    def run(self, samples: Sequence[Sample], started: float) -> Report:
        self._note_signature()
        try:
            for number, sample in enumerate(samples):
                if self.settings.fail_fast and self.tally.findings():
                    self.tally.doubt("the other samples: --fail-fast stopped at the first finding")
                    break
                self.tally.sample = number
                self.settings.tell("samples", number, len(samples))
                with Store() as store:
                    models = self.original, self.converted
                    self._judge(align_sample(models, self.signature, self.goal, self.pair, sample, store))
            self._hold_to_budget()
        except KeyboardInterrupt:
            self.tally.doubt("what came after the interrupt")
            raise Interrupted(self._report(samples, started)) from None
        return self._report(samples, started)

    def _note_signature(self) -> None:
        signature, graph = self.signature, self.original.model.graph
        for name in (name for name in self.goal.outputs if name not in signature.outputs):
            message = f"the converted model lacks the output {name!r}"
            advice = "if that is intended, name the others with --outputs; if it was renamed, use --map"
            self.tally.blame_output(
                name, Symptom(kind="shape", wrong_side="candidate", message=message), advice
            )
        dropped = [
            x.name or "" for x in graph.inputs if x.name not in signature.inputs and not x.is_initializer()
        ]
        if dropped:
            self.tally.ledger.note(
                Note(kind="signature", message=f"the converted model has no input {listed(dropped)}")
            )
        if guessed := [
            f"{name}={signature.inputs[name].name}" for name in signature.guessed if name in signature.inputs
        ]:
            message = f"inputs were matched by their order: {', '.join(guessed)}; --map says otherwise"
            self.tally.ledger.note(Note(kind="signature", message=message))

    def _judge(self, aligned: Aligned) -> None:
        walk, rulings = aligned.walk, dict[Site, Ruling]()
        for site in walk.sites.values():
            if not is_reduced(site, self.policy):
                rulings[site] = rule(walk, site, self.policy)
                if self.settings.fail_fast and rulings[site].symptom:
                    break
        impacts = self._measure_impacts(aligned, rulings)
        loops = {site.original.nodes[-1]: impact for site, impact in impacts.items()}
        for site in walk.sites.values():
            if is_reduced(site, self.policy):
                loop = walk.original.loops.get(site.original.nodes[-1])
                impact = loops.get(loop, 0.0) if loop else impacts.get(site, 0.0)
                rulings[site] = rule_reduced(walk, site, self.policy, impact)
        self._refuse_wrong_guess(walk, rulings)
        self._record(walk, rulings, impacts)
        if not (self.settings.fail_fast and self.tally.findings()):
            self._judge_outputs(aligned)

    def _measure_impacts(self, aligned: Aligned, rulings: dict[Site, Ruling]) -> dict[Site, float]:
        walk = aligned.walk
        sites = [
            site
            for site in walk.sites.values()
            if site.error and not site.failure and site.original.nodes[-1] not in walk.original.loops
            if (_adds_error(walk, site) if site.narrowed else site in rulings and rulings[site].symptom)
        ]
        sites.sort(key=lambda site: -site.error)
        if rest := sites[_MOST_IMPACTS:]:
            self.tally.leave_out(
                f"the impact of {count(len(rest), 'site')} whose own error is {rest[0].error:.2g} or less"
            )
        impacts = Impacts(
            walk, aligned.yardstick, self.pair, lambda *done: self.settings.tell("impacts", *done)
        )
        return impacts.measure(sites[:_MOST_IMPACTS])

    def _refuse_wrong_guess(self, walk: Walk, rulings: dict[Site, Ruling]) -> None:
        guessed = {x: name for name, x in walk.original.inputs.items() if name in self.signature.guessed}
        for site, ruling in rulings.items():
            read = [walk.twins[value].original for value in site.converted.inputs]
            ours, theirs = ([x for x in side if x in guessed] for side in (site.original.inputs, read))
            if ruling.symptom and ours != theirs:
                raise self.signature.refusal(
                    f"the inputs {listed(guessed.values())} do not match in their order"
                )

    def _record(self, walk: Walk, rulings: dict[Site, Ruling], impacts: dict[Site, float]) -> None:
        # A site in a loop's body says more than the loop that it makes wrong.
        explained = {
            walk.original.loops.get(site.original.nodes[-1]) for site, x in rulings.items() if x.symptom
        }
        for value, site in walk.sites.items():
            if (ruling := rulings.get(site)) is None:
                self.tally.doubt("the rest of the model: --fail-fast stopped at the first finding")
                return
            if site.original.nodes[-1] in explained:
                ruling = Ruling("unjudged", reason="its body has a finding")
            self.tally.add(walk, site, ruling, impacts.get(site), drift(walk, value))
            if site in impacts and site.narrowed:
                names = names_to_keep(site)
                self._impacts[names] = max(self._impacts.get(names, 0.0), impacts[site])
            if self.settings.fail_fast and ruling.symptom:
                rulings = {}
        self.tally.close_sample(walk)

    def _judge_outputs(self, aligned: Aligned) -> None:
        """What no single site shows."""
        walk, yardstick, tally = aligned.walk, aligned.yardstick, self.tally
        self.settings.tell("the whole model")
        if isinstance(got := aligned.whole_outputs(self.converted), Failure):
            if got.kind == "unsupported":
                tally.doubt(
                    f"the converted model as a whole, which {self.pair.candidate.spec} cannot run: {got.message}"
                )
            elif not tally.findings():
                symptom = Symptom(kind=got.kind, wrong_side="candidate", message=got.message)
                tally.blame_output(
                    next(iter(yardstick.right)), symptom, "the converted model fails as a whole"
                )
            return
        errors = yardstick.errors(got)
        self._errors = {name: max(error, self._errors.get(name, 0.0)) for name, error in errors.items()}
        name, error = max(errors.items(), key=lambda item: item[1])
        if self.goal.max_error is not None:
            self._hybrids.append((error, Hybrid(walk, yardstick, {x: aligned.outputs[x] for x in errors})))
        if not tally.findings():
            self._judge_whole(aligned, got, name, error)

    def _judge_whole(self, aligned: Aligned, got: dict[str, Value], name: str, error: float) -> None:
        """When every site passes. `name` is the worst output, and `error` its own."""
        walk, yardstick, tally = aligned.walk, aligned.yardstick, self.tally
        rights = {x: yardstick.masked(right) for x, right in yardstick.right.items()}
        broken = [x for x in got if x in rights and _turned_non_finite(rights[x], yardstick.masked(got[x]))]
        if not any(map(_shows_something, rights.values())):
            tally.doubt("the outputs, which are empty or NaN in the original on these inputs")
        elif broken:
            sites = (site for x, site in walk.sites.items() if drift(walk, x) == math.inf > site.error)
            message = f"the output {broken[0]!r} has NaN or infinities, and the original's has none there"
            symptom = Symptom(kind="special", wrong_side="candidate", message=message)
            cause = "the errors of earlier sites add up to this"
            tally.blame_output(broken[0], symptom, cause, next(map(node_names, sites), None))
        elif any(site.narrowed for site in walk.sites.values()):
            if error > _LARGE and self.goal.max_error is None:
                message = (
                    "the narrower types explain each site's error, but together they change the outputs much; "
                    "--max-error finds nodes to keep in float"
                )
                tally.ledger.note(Note(kind="accuracy", message=message))
        elif (
            error > _GROSS
            and self.policy.candidate == "f32"
            and all(x.unit <= 2.0**-24 for x in types_in(walk.converted.nodes))
            and error > 100 * yardstick.error(aligned.stepwise_outputs())
        ):
            message = f"{name!r} is off by {error:.2g} only in a run of the whole converted model"
            tally.doubt(f"{message}; try `onnxcheck check` on it")

    def _hold_to_budget(self) -> None:
        budget = self.goal.max_error
        name, error = max(self._errors.items(), key=lambda item: item[1], default=("", 0.0))
        if budget is None or error <= budget:
            return
        size = (
            f"a relative error of {error:.2g}" if math.isfinite(error) else "another shape, NaN or infinities"
        )
        message = f"{name!r} has {size}, above --max-error {budget:g}"
        symptom = Symptom(
            kind="value",
            wrong_side="candidate",
            message=message,
            output=name,
            relative_error=error if math.isfinite(error) else None,
        )
        worst = next((site.nodes for site in self.tally.sites()), None)
        self.tally.blame_output(name, symptom, "this site has the largest impact" if worst else "", worst)
        if self._impacts and not self.settings.fail_fast:
            hybrids = [hybrid for _, hybrid in sorted(self._hybrids, key=lambda item: -item[0])]
            found = find_remedy(hybrids, self._impacts, budget, lambda: self.settings.tell("remedy"))
            self._remedy, caveat = vetted(found, hybrids[0], self.original.node_names)
            if caveat:
                self.tally.ledger.note(Note(kind="remedy", message=caveat))

    def _report(self, samples: Sequence[Sample], started: float) -> Report:
        findings, ledger = self.tally.findings(), self.tally.ledger
        nodes = ledger.nodes(findings)
        return Report(
            job="compare",
            verdict=self.tally.verdict(nodes),
            findings=findings,
            notes=ledger.notes(),
            nodes=nodes,
            sites=self.tally.sites(),
            remedy=self._remedy,
            not_checked=ledger.not_checked,
            end_to_end=[
                OutputError(output=name, relative_error=error if math.isfinite(error) else None)
                for name, error in self._errors.items()
            ],
            model=self.original.label,
            converted=self.converted.label,
            reference=str(self.pair.reference.spec),
            candidate=str(self.pair.candidate.spec),
            samples=len(samples),
            generated=list(dict.fromkeys(line for sample in samples for line in sample.generated)),
            versions=versions(self.pair),
            seconds=round(time.monotonic() - started, 3),
        )


def _adds_error(walk: Walk, site: Site) -> bool:
    """Not so a node that only moves values which were rounded before it."""
    [output], (expected, actual) = site.original.outputs, walk.results(site)
    inherits = all(not walk.twins[value].view.is_plain for value in site.converted.inputs[:1])
    if (
        rounds(site.original, output)
        or not inherits
        or site.error == math.inf
        or not any(True for _ in site.converted.inputs)
    ):
        return True
    return distance(site.view.decode(site.view.encode(expected)), actual) > 0


def _shows_something(value: object) -> bool:
    tensors = [x for x, _ in pairs(value, value) if x is not None and x.size]
    return any(not is_float(x.dtype) or not np.isnan(x).all() for x in tensors)


def _turned_non_finite(right: object, got: object) -> bool:
    return any(
        one is not None
        and other is not None
        and is_float(one.dtype)
        and np.isfinite(one).all() > np.isfinite(other).all()
        for one, other in pairs(right, got)
    )
