"""The sentences that every renderer shares."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from onnxcheck.findings import CaseStatus, Finding, Generation, Report, SearchResult

_EFFECTS = {
    "value": "wrong values",
    "special": "a wrong NaN, infinity or sign of zero",
    "shape": "a wrong shape",
    "dtype": "a wrong type",
    "error": "an error",
    "crash": "a crash",
    "timeout": "a hang",
}
_SHOWN_TEXT = 300  # characters
GAPS = {
    "fallback": "ran on another provider",
    "unsupported": "not supported",
    "unjudged": "could not be judged",
    "mistrusted": "proved nothing",
    "unreached": "not reached",
    "random": "random",
    "python": "run once in Python",
    "skipped": "skipped",
}


def printable(text: str) -> str:
    """Names come from models, and must not move the cursor or break a line or an XML file."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(names: Sequence[str]) -> str:
    """A few names in full, or the first and the last."""
    if len(names) <= 3 and sum(map(len, names)) < 70:
        return ", ".join(names)
    if len(names) == 1:
        return names[0]
    scope = names[0].rpartition("/")[0] + "/"
    return f"{names[0]} .. {names[-1].removeprefix(scope)}"


def label(finding: Finding, level: str = "error") -> str:
    return (
        f"{level}[{'gate' if finding.gate else finding.kind if finding.max_error is None else 'max-error'}]"
    )


def reason(known: Finding) -> str:
    """Why the baseline accepts a finding."""
    return known.reason or "no reason given"


def headline(finding: Finding) -> str:
    if finding.max_error is not None:
        return f"the conversion misses --max-error {finding.max_error:g}"
    if finding.gate:
        return f"the outputs miss {finding.gate}"
    ops = finding.op_types
    if finding.module_class and not finding.optimizers:
        return f"{_EFFECTS[finding.kind]} in {module_name(finding.module or '')} ({finding.module_class})"
    where = ", ".join(ops) if 0 < len(ops) <= 4 else count(len(ops or finding.nodes), "node")
    where += f", with {finding.condition}" if finding.condition else ""
    if finding.optimizers:
        return f"{finding.optimizers[0]} causes {_EFFECTS[finding.kind]} in {where}"
    return f"{_EFFECTS[finding.kind]} in {where}"


def module_name(name: str) -> str:
    return f"submodule {name}" if name else "the module itself"


def original(report: Report) -> str:
    """What the converted model is held against."""
    return f"{report.model} in PyTorch" if report.modules else f"{report.model} on {report.reference}"


def location(finding: Finding) -> str:
    more = f"   (and {len(finding.places) - 1} more like it)" if len(finding.places) > 1 else ""
    return span(finding.places[0] if finding.places else finding.nodes) + more


def evidence(finding: Finding, report: Report) -> list[tuple[str, str]]:
    converted = "the converted model" + (
        f", on {report.candidate}" if report.candidate != report.reference else ""
    )
    sides = {
        "candidate": converted if report.converted else f"candidate, {report.candidate}",
        "reference": f"reference, {report.reference}",
        "both": "both",
        "unknown": "unknown: the sides differ, and nothing could say which is right",
    }
    rows = [("forward", f"{finding.module_file}:{finding.module_line}")] * bool(finding.module_file)
    if others := [name for name in dict.fromkeys(finding.modules) if name != finding.module]:
        rows.append(("also in", span(others)))
    rows += [("wrong side", sides[finding.wrong_side]), ("symptom", finding.message)]
    if worst := finding.worst:
        allowed = f" +- {worst.allowed}" if worst.allowed else ""
        rows.append(("worst", f"{worst.index}  got {worst.got}, right {worst.right}{allowed}"))
    if finding.cause:
        rows.append(("cause", finding.cause))
    begun = max(report.samples, finding.sample + 1)  # an interrupt can cut the finding's own sample short
    if finding.step is not None:
        rows.append(("step", str(finding.step)))
    elif begun > 1 and not finding.gate:
        rows.append(("sample", f"{finding.sample + 1} of {begun}"))
    return rows


def advice(finding: Finding) -> list[tuple[str, str]]:
    rows = []
    if finding.workaround:
        rows += [
            ("workaround", finding.workaround["python"]),
            ("as a backend", finding.workaround["backend"]),
        ]
    if finding.reproducer:
        rows.append(("reproducer", f"{finding.reproducer}/"))
    return rows + [("note", remark) for remark in finding.remarks]


def finding_text(finding: Finding, report: Report) -> str:
    rows = [("where", location(finding)), *evidence(finding, report), *advice(finding)]
    return "\n".join(printable(f"{title}: {text}") for title, text in rows)


def outcome(report: Report) -> str:
    noun = "new finding" if report.known else "finding"
    text = {
        "pass": f"no {noun}s",
        "fail": count(len(report.findings), noun),
        "inconclusive": "too little was proved",
    }[report.verdict]
    return f"{text}, {len(report.known):,} known" if report.known else text


def coverage(report: Report) -> str:
    if report.job == "conformance":
        counts = Counter(case.status for case in report.cases)
        parts = (f"{counts[status]:,} {status}" for status in get_args(CaseStatus) if counts[status])
        return f"{count(counts.total(), 'case')}: {', '.join(parts)}".removesuffix(": ")
    statuses = Counter(node.status for node in report.nodes if node.status != "constant")
    is_steps = report.generation and report.generation.steps == report.samples
    samples = f" on {count(report.samples, 'step' if is_steps else 'sample')}" if report.samples > 1 else ""
    return f"{statuses['pass'] + statuses['fail']:,} of {count(statuses.total(), 'node')} checked{samples}"


def search(result: SearchResult) -> str:
    """What the search did."""
    discarded = f", {result.discarded:,} rejected by the reference" * bool(result.discarded)
    return f"{count(result.trials, 'more set')} of inputs{discarded}, {result.judged:,} judged node by node"


def gaps(report: Report) -> list[str]:
    """What was not checked."""
    lines, noun = [], "case" if report.cases else "node"
    for status, what in GAPS.items():
        if ops := Counter(x.op_type for x in report.cases or report.nodes if x.status == status):
            names = ", ".join(op for op, _ in ops.most_common(3)) + (", ..." if len(ops) > 3 else "")
            lines.append(f"{count(ops.total(), noun)} {what} ({names})")
    return lines + report.not_checked


def end_to_end(report: Report) -> str:
    """The worst float output, and the worst of the others."""
    errors, parts = report.end_to_end, []
    if unlike := [x.output for x in errors if x.relative_error is None and x.unequal_share is None]:
        return f"{unlike[0]} differs in shape, type, NaN or infinity"
    if floats := [(x.relative_error, x.output) for x in errors if x.relative_error]:
        error, output = max(floats)
        parts.append(f"relative error {error:.2g} in {output}{', the worst output' * (len(floats) > 1)}")
    deployed = max((x.deployed_error for x in errors if x.deployed_error is not None), default=None)
    if deployed is not None and (floats or deployed):
        parts = [*(parts or ["identical as written"]), f"{deployed:.2g} in a default session on this machine"]
    if others := [(x.unequal_share, x.output) for x in errors if x.unequal_share]:
        share, output = max(others)
        parts.append(f"{100 * share:.3g}% of the elements of {output} differ")
    text = "; ".join(parts) or ("every output is identical" if errors else "")
    if text and report.job == "compare" and report.generation and report.generation.steps > 1:
        return f"{text}, in the steps that were ranked"
    return f"{text}, before the search" if text and report.search and report.search.judged else text


def figures(report: Report) -> list[tuple[str, str]]:
    """What the sides' difference means for tokens, classes and embeddings."""
    rows = _generation(report.generation) if report.generation else []
    scores = [x for x in report.end_to_end if x.top1_agreement is not None]
    if worst := min(scores, key=lambda x: x.top1_agreement or 0, default=None):
        shares = f"top-1 {_percent(worst.top1_agreement)}, top-5 {_percent(worst.top5_agreement)}"
        rows.append(("agreement", f"{shares} in {worst.output}"))
    vectors = [x for x in report.end_to_end if x.min_cosine is not None]
    if worst := min(vectors, key=lambda x: x.min_cosine or 0, default=None):
        rows.append(("lowest cosine", f"{worst.min_cosine:.6f} in {worst.output}"))
    return rows


def _generation(found: Generation) -> list[tuple[str, str]]:
    steps = count(found.steps, "step")
    if found.top1_agreement is None:
        error = "is not finite" if found.relative_error is None else f"reaches {found.relative_error:.2g}"
        return [("generation", f"over {steps}, each side on its own state, the relative error {error}")]
    kl = "infinite" if found.kl is None else f"{found.kl:.2g} nats"
    parting = (
        ""
        if found.first_divergence is None
        else f"; the tokens first differ at step {found.first_divergence}"
    )
    rows = [
        ("generation", f"over {steps}, top-1 agreement {_percent(found.top1_agreement)}, KL {kl}{parting}")
    ]
    if found.text is not None:
        rows.append(("text", ("..." if found.text[:-_SHOWN_TEXT] else "") + repr(found.text[-_SHOWN_TEXT:])))
    if found.reference_token is not None:
        rows.append(
            (
                "then",
                f"{found.reference_token!r} on the reference, {found.candidate_token!r} on the candidate",
            )
        )
    return rows


def _percent(share: float | None) -> str:
    return f"{100 * (share or 0):.4g}%"
