"""The tasks of a sweep. They run wherever there is a free core, and keep their backend for the next task."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from onnxcheck import defaults
from onnxcheck.backends.pair import Pair
from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.cases.case import Case
from onnxcheck.findings import Finding, Symptom
from onnxcheck.jobs.sweep.records import Batch, Explanation, Identity, Record, Target
from onnxcheck.jobs.sweep.trial import Trial
from onnxcheck.judge.assess import assess, policy_for
from onnxcheck.localize.explain import Explainer
from onnxcheck.localize.incident import Incident

_ORACLE = Target("oracle", (), defaults.TIMEOUT)
_idle: defaultdict[Target, list[Worker]] = defaultdict(list)  # a Dask worker runs tasks in several threads


def run_batch(target: Target, cases: Sequence[Case]) -> Batch:
    with _borrowed(target) as worker:
        identity = Identity(worker.versions, worker.precision)
        return Batch(identity, [_run(Trial(case, worker)) for case in cases])


def explain(target: Target, case: Case, symptom: Symptom, reproducer: bool) -> Explanation:
    """The reproducer comes back as bytes, since this may be another machine."""
    with _borrowed(target) as worker, TemporaryDirectory(prefix="onnxcheck-") as scratch:
        finding = _diagnose(Trial(case, worker), symptom, Path(scratch) if reproducer else None)
        folder = Path(finding.reproducer or scratch)
        files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
    return Explanation(finding, files)


def release() -> None:
    """Ends the backends that no task is using."""
    for workers in list(_idle.values()):
        with suppress(IndexError):
            while True:
                workers.pop().close()


@contextmanager
def _borrowed(target: Target) -> Iterator[Worker]:
    try:
        worker = _idle[target].pop()
    except IndexError:
        worker = Worker(Spec.parse(target.backend), target.libraries, target.timeout)
    try:
        yield worker
    except BaseException:
        worker.close()  # an answer may be left unread
        raise
    _idle[target].append(worker)


def _run(trial: Trial) -> Record:
    record = trial.run()
    if record.symptom and len(trial.region.nodes) > 1:  # its name says too little to group it by
        finding = _diagnose(trial, record.symptom, None)
        record.op_types, record.optimizers = finding.op_types, finding.optimizers
        culprits = [node for node in trial.region.nodes if node.name in finding.nodes]
        if len(culprits) == 1:
            trial.blame(record, culprits[0])
    return record


def _diagnose(trial: Trial, symptom: Symptom, reproducers: Path | None) -> Finding:
    """With no limit on time, which would make the report depend on the machine. Cases are small."""
    feeds = trial.stimulus.feeds
    with _borrowed(_ORACLE) as oracle:
        pair = Pair(oracle, trial.worker)
        policy = policy_for(pair)
        if trial.stimulus.answer and not assess(pair.observe(trial.region, feeds), policy).symptom:
            remark = "not shrunk: it fails only against the outputs that come with the case"
            return Incident(trial.region, feeds, symptom).finding(remarks=[remark])
        explainer = Explainer(pair, policy, math.inf, reproducers)
        finding = explainer.explain([Incident(trial.region, feeds, symptom)])[0]
    return replace(finding, wrong_side="candidate")
