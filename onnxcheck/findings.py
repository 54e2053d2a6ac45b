"""The records that every stage passes on. `Report` is also the schema of the JSON report."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

REPORT_VERSION = 1

Kind = Literal["value", "special", "shape", "dtype", "error", "crash", "timeout"]
Side = Literal["candidate", "reference", "both", "unknown"]
Status = Literal[
    "pass",
    "fail",
    "fallback",
    "unsupported",
    "random",
    "unreached",
    "unjudged",
    "python",
    "constant",
    "skipped",
]
CaseStatus = Literal["pass", "fail", "crash", "timeout", "unsupported", "fallback", "mistrusted", "known"]
FAILURES: tuple[CaseStatus, ...] = ("fail", "crash", "timeout")
Verdict = Literal["pass", "fail", "inconclusive"]


class Element(Struct, frozen=True, kw_only=True):
    """One wrong element. Values are text, since JSON has no NaN and loses large integers."""

    index: list[int]
    got: str
    right: str
    allowed: str = ""  # the error that rounding explains; empty where the value must be exact


class Symptom(Struct, frozen=True, kw_only=True):
    """What went wrong in one run of one region."""

    kind: Kind
    wrong_side: Side
    message: str  # one line, such as a runtime's error or "97,920 of 98,304 elements out of bounds"
    output: str = ""  # the tensor that shows it
    worst: Element | None = None
    relative_error: float | None = None  # L2 norm of the error over that of the right values; never NaN
    exit_status: str = ""  # of a crash: the name of the signal, or "exit code N"


class Vertex(Struct, frozen=True):
    """A box in the picture of a subgraph."""

    role: Literal["input", "constant", "node", "output", "rest"]
    name: str
    label: str
    reads: list[int] = []  # the positions of earlier vertices


class ErrorMap(Struct, frozen=True, kw_only=True):
    """Where in a tensor the errors lie. Of n bins along an axis, each spans ceil(size / n) indices."""

    shape: list[int]
    # The last axis above size 1 runs across, and the others down. A digit is the worst error in its cell: 9
    # for the tensor's worst, 3 less for each factor of ten, and 0 for a thousandth of it or less.
    grid: list[str]
    shares: list[list[float]]  # for each axis, of the squared error in each bin


class Occurrence(Struct, frozen=True, kw_only=True):
    """One kind of symptom at one place of a finding, as it showed before any shrinking."""

    nodes: list[str]  # the place
    region: list[str]  # the nodes that failed together: its region, or its sites
    kind: Kind
    wrong_side: Side
    relative_error: float | None = None  # the worst over the samples
    searched: bool = False  # on samples of the search, which are kept apart from the job's own

    @classmethod
    def of(cls, symptom: Symptom, nodes: list[str], region: list[str]) -> "Occurrence":
        kind, side, error = symptom.kind, symptom.wrong_side, symptom.relative_error
        return cls(nodes=nodes, region=region, kind=kind, wrong_side=side, relative_error=error)


def worst_occurrences(occurrences: Iterable[Occurrence]) -> list[Occurrence]:
    """Returns one for each place, kind, wrong side and sort of sample, with their largest error."""
    worst: dict[tuple[object, ...], Occurrence] = {}
    for each in occurrences:
        key = each.kind, each.wrong_side, each.searched, *each.nodes
        first = worst.get(key, each)
        errors = (x.relative_error for x in (first, each) if x.relative_error is not None)
        region = list(dict.fromkeys(first.region + each.region))
        worst[key] = replace(first, region=region, relative_error=max(errors, default=None))
    return list(worst.values())


class Finding(Symptom, frozen=True, kw_only=True):
    """A fault: its symptom, where it is, and what is known of its cause."""

    nodes: list[str]  # the culprits at every place
    places: list[list[str]] = []  # the same, place by place; the symptom is that of the first
    occurrences: list[Occurrence] = []  # how each place failed, where a region or a site showed it
    op_types: list[str] = []  # of the first place
    sample: int = 0
    optimizers: list[str] = []  # passes whose disabling removes the fault; `workaround` has a sufficient set
    cause: str = ""
    condition: str = ""  # of `conformance`: what sets the failing cases apart from those that pass
    workaround: dict[str, str] = {}  # "python" and "backend"; present only when it was run and worked
    excerpt: str = ""  # the first place as ONNX text
    subgraph: list[Vertex] = []  # the same, to draw
    error_map: ErrorMap | None = None  # of `output`
    remarks: list[str] = []
    reproducer: str | None = None
    max_error: float | None = None  # of `compare`: the --max-error, if the finding is that it was missed
    gate: str = ""  # the option and its limit, if the finding is that a figure has missed it
    figure: float | None = None  # that figure, if it is finite
    reason: str = ""  # of a known finding: why the baseline accepts it
    step: int | None = None  # of a loop, if the sample is one
    # Where the original is a PyTorch module. Then `nodes` are those of the ONNX file.
    module: str | None = (
        None  # the innermost wrong submodule, as in `named_modules()`; "" is the module itself
    )
    module_class: str = ""
    module_file: str = ""  # where its `forward` is defined
    module_line: int | None = None
    modules: list[str] = []  # the submodule of each of the `places`


class Note(Struct, frozen=True, kw_only=True):
    """Worth knowing, but no fault. Notes with the same kind and message are merged into one."""

    kind: str
    message: str
    nodes: list[str] = []


class NodeResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    op_type: str
    status: Status
    reason: str = ""
    # Relative L2 errors of the node's output, where they were measured. For integers, the share that differs.
    local_error: float | None = None  # given the reference's inputs
    accumulated_error: float | None = None  # given what the candidate computed before it
    module: str | None = None  # the PyTorch submodule whose work it does


class ModuleResult(Struct, frozen=True, kw_only=True):
    """One submodule of a PyTorch original."""

    name: str  # as in `named_modules()`
    class_name: str
    status: Status  # the gravest of its own work and its children's
    paired: bool = True  # if false, the file has no tensor for its result, and a larger site stood for it
    local_error: float | None = None  # the worst of its own sites


class SiteResult(Struct, frozen=True, kw_only=True):
    """A part of the original model, and what its conversion costs."""

    nodes: list[str]
    local_error: float | None  # relative L2, given exact inputs; None where it is not finite
    impact: float | None  # the same at the model's outputs, if only this site were converted
    op_types: list[str] = []
    precision: str = ""  # the narrower type that the site now uses, if any
    sqnr: float | None = None  # `local_error` in decibels of signal to noise
    clipped: float | None = None  # the share of values beyond the quantised range
    module: str | None = None  # the PyTorch submodule whose work it does


class Remedy(Struct, frozen=True, kw_only=True):
    """Nodes to keep in float, so that a conversion meets its error budget."""

    nodes: list[str]
    relative_error: float  # of the worst output, in a run with these nodes kept
    weight_share: float = 0.0  # of the original's weights, by number, that these nodes hold
    modules: list[str] = []  # the PyTorch submodules whose work they do
    figures: dict[str, float] = {}  # those that the gates go by, in the same run


class CaseResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One conformance case."""

    id: str
    op_type: str
    status: CaseStatus
    dtype: str = ""
    reason: str = ""


class OutputError(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How far the whole model's output on the candidate is from the reference's, at worst."""

    output: str
    # One of the two is given, unless shapes, types or non-finite values differ.
    relative_error: float | None  # L2, of floats
    unequal_share: float | None = None  # of integers, booleans and strings
    deployed_error: float | None = (
        None  # of `compare`: `relative_error` in a default session, if that ran too
    )
    # Of class scores: the share of the rows whose best class is the candidate's best, or among its best five.
    top1_agreement: float | None = None
    top5_agreement: float | None = None
    min_cosine: float | None = None  # of embeddings: the lowest cosine between the two sides' rows


class Generation(Struct, frozen=True, kw_only=True):
    """What a loop of steps gives when each side runs on its own state, and both read the reference's tokens."""

    steps: int
    relative_error: float | None = None  # L2, of the logits or of the worst output, in the worst step
    # Of a language model.
    top1_agreement: float | None = None  # the share of the steps in which both sides choose the same token
    kl: float | None = None  # the mean of KL(reference, candidate) at the last position, in nats
    first_divergence: int | None = None  # the first step in which they choose different ones
    # With a tokenizer.
    text: str | None = None  # the prompt, and what both write before that step
    reference_token: str | None = None
    candidate_token: str | None = None


class SearchResult(Struct, frozen=True, kw_only=True):
    """What the search for inputs did."""

    trials: int  # sets of inputs that it ran
    discarded: int  # those of them that the reference rejected
    judged: int  # those that became samples, and were judged node by node
    finished: bool  # whether it had nothing left to try
    seconds: float


class Report(Struct, kw_only=True):
    format_version: int = REPORT_VERSION
    job: str = "check"
    verdict: Verdict
    findings: list[Finding]
    known: list[Finding] = []  # of `check` and `compare`: the findings that the baseline accepts
    notes: list[Note]
    nodes: list[NodeResult] = []
    sites: list[SiteResult] = []  # of `compare`, by falling impact
    remedy: Remedy | None = None  # of `compare`
    modules: list[ModuleResult] = []  # of `compare` with a PyTorch module, parents before their children
    cases: list[CaseResult] = []  # of `conformance`
    not_checked: list[str] = []  # beyond what the statuses of the nodes say
    next_steps: list[str] = []  # of an inconclusive verdict: what stands in the way of a pass, and what to do
    obstacles: list[str] = []  # of a failed `check` or `compare`: the same, were its findings accepted
    end_to_end: list[OutputError] = []
    generation: Generation | None = None  # of a job that ran in steps
    model: str = ""
    converted: str = ""  # of `compare`, where `model` is the original
    reference: str = ""
    candidate: str = ""
    samples: int = 1  # those that ran; after an interrupt, those that finished
    generated: list[str] = []  # one line for each generated input
    search: SearchResult | None = None  # None if it was off
    versions: dict[str, dict[str, str]] = {}  # of "onnxcheck", "reference" and "candidate"
    seconds: float = 0.0
