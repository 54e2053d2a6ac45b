"""Defines the tasks of a sweep. They run wherever there is a free core, and keep their backend for the next task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxcheck.backends.spec import Spec
from onnxcheck.backends.worker import Worker
from onnxcheck.cases.case import Case
from onnxcheck.files import scratch_folder
from onnxcheck.findings import Symptom
from onnxcheck.jobs.conformance.case import CaseRun
from onnxcheck.jobs.conformance.explain import explain_case, narrow_down
from onnxcheck.jobs.conformance.records import Batch, Explanation, Identity, Record, Target

_idle: defaultdict[Target, list[Worker]] = defaultdict(list)  # a Dask worker runs tasks in several threads


def run_batch(target: Target, cases: Sequence[Case]) -> Batch:
    """Runs some cases, and returns their records."""
    with _borrowed(target) as worker:
        identity = Identity(worker.versions, worker.precision)
        return Batch(identity, [_run(CaseRun(case, worker)) for case in cases])


def explain(target: Target, case: Case, symptom: Symptom, reproducer: bool) -> Explanation:
    """Explains one failing case. Its reproducer comes back as bytes, since this may be another machine."""
    with _borrowed(target) as worker, scratch_folder() as scratch:
        finding = explain_case(CaseRun(case, worker), symptom, scratch if reproducer else None)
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


def _run(run: CaseRun) -> Record:
    record = run.run()
    if record.symptom and len(run.region.nodes) > 1:  # its name says too little to group it by
        narrow_down(run, record, record.symptom)
    return record
