"""Reports how the inputs and outputs of a converted model differ from the original's."""

from collections.abc import Container, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxcheck.align.counterparts import Counterparts
from onnxcheck.align.signature import Dims, Rejected, Signature, axes_in_order_of, axis_name, is_fixed
from onnxcheck.findings import Finding, Note
from onnxcheck.graph.declarations import declaration_of
from onnxcheck.graph.defects import Defect
from onnxcheck.graph.load import Loaded
from onnxcheck.graph.outline import outline
from onnxcheck.graph.region import name_of
from onnxcheck.inputs.signature import listed
from onnxcheck.jobs.compare.sample import AlignedSample
from onnxcheck.jobs.compare.sites import JudgedSite


def interface_notes(signature: Signature) -> Iterator[Note]:
    """Yields a note for each input and output that a caller of the converted model must treat otherwise."""
    original, converted = signature.original, signature.converted
    dropped = [
        name_of(x) for x in original.inputs if x.name not in signature.inputs and not x.is_initializer()
    ]
    if dropped:
        yield Note(kind="signature", message=f"the converted model has no input {listed(dropped)}")
    guessed = [f"{x}={signature.inputs[x].name}" for x in signature.guessed if x in signature.inputs]
    if guessed:
        message = f"inputs were matched by their order: {', '.join(guessed)}; --map says otherwise"
        yield Note(kind="signature", message=message)
    messages = [
        *_changes("input", [x for x in original.inputs if not x.is_initializer()], signature.inputs, ()),
        *_changes("output", original.outputs, signature.outputs, signature.guessed),
    ]
    if added := [name_of(x) for x in converted.outputs if x not in signature.outputs.values()]:
        messages.append(f"the converted model has outputs that match none of the original's: {listed(added)}")
    yield from (Note(kind="interface", message=message) for message in messages)


def lacking_outputs(signature: Signature, wanted: Sequence[str]) -> Finding | None:
    """Returns one finding for all the `wanted` outputs that the converted model lacks."""
    lacking = [x for x in signature.original.outputs if x.name in wanted and x.name not in signature.outputs]
    if not lacking:
        return None
    places = [[name_of(node)] for node in dict.fromkeys(value.producer() for value in lacking) if node]
    return Finding(
        kind="shape",
        wrong_side="candidate",
        message=f"the converted model lacks the output{'s' * (len(lacking) > 1)} {listed(map(name_of, lacking))}",
        nodes=[name for [name] in places],
        places=places,
        cause="if that is intended, name the others with --outputs; if it was renamed, use --map",
    )


def rejection(rejected: Rejected, original: Loaded, converted: Loaded, sample: int) -> Finding:
    """Returns the finding for inputs that the converted model does not take, at the first node that reads them.

    A reader that the conversion removed comes first, as a Shape does that was folded along with a free axis.
    """
    if rejected.original is None:
        graph = outline(converted.model).graph
        nodes = Counterparts(original, graph).of_defect(Defect("", tensor=name_of(rejected.converted)))
    else:
        kept = {node.op_type for node, _ in rejected.converted.uses()}
        readers = [node for node in original.model.graph.all_nodes() if rejected.original in node.inputs]
        nodes = sorted(readers, key=lambda node: node.op_type in kept)
    return Finding(
        kind=rejected.kind,
        wrong_side="candidate",
        message=str(rejected),
        nodes=[name_of(node) for node in nodes[:1]],
        cause=_why_rejected(rejected),
        sample=sample,
    )


def refuse_wrong_guess(signature: Signature, aligned: AlignedSample, judged: Sequence[JudgedSite]) -> None:
    """Raises `InputError` if a site fails because inputs that were paired by their order are swapped."""
    alignment = aligned.alignment
    guessed = {x: name for name, x in alignment.original.inputs.items() if name in signature.guessed}
    for site in (each.site for each in judged if each.judgement.symptom):
        wanted = [value for value in site.original.inputs if value in guessed]
        twins = (alignment.twins[value].original for value in site.converted.inputs)
        if wanted != [value for value in twins if value in guessed]:
            raise signature.refusal(f"the inputs {listed(guessed.values())} do not match in their order")


def _why_rejected(rejected: Rejected) -> str:
    if rejected.original is None:
        return "the conversion added an input, or made one of a constant"
    return "; ".join(
        _changes("input", [rejected.original], {name_of(rejected.original): rejected.converted}, ())
    )


def _changes(
    role: str, originals: Sequence[ir.Value], matches: Mapping[str, ir.Value], guessed: Container[str]
) -> Iterator[str]:
    """Words the change of each input or output. Which of the `guessed` is which, only their values tell."""
    for was in originals:
        if (now := matches.get(name_of(was))) is None:
            continue
        changed = list(_changed_aspects(was, now))
        parts = [] if was.name == now.name else ["renamed" if was.name in guessed else f"named {now.name!r}"]
        if changed:
            parts.append(f"{declaration_of(now)}, and was {declaration_of(was)}: {', '.join(changed)}")
        if parts:
            yield f"the {role} {was.name!r} is now {' and '.join(parts)}"


def _changed_aspects(was: ir.Value, now: ir.Value) -> Iterator[str]:
    if was.type is not None and now.type is not None and was.type != now.type:
        yield "its type changed"
    if was.shape is None or now.shape is None:
        if was.is_graph_input() and (was.shape is None) != (now.shape is None):
            yield "its rank was fixed" if was.shape is None else "its rank is free"
    elif len(was.shape) != len(now.shape):
        yield "its rank changed"
    elif (dims := axes_in_order_of(was, now)) is None:
        yield "its shape changed"
    else:
        if dims != list(was.shape):
            yield "its channels moved"
        yield from _changed_axes(dims, list(now.shape), is_input=was.is_graph_input())


def _changed_axes(before: Dims, after: Dims, *, is_input: bool) -> Iterator[str]:
    """Words the axes that were frozen or freed. Converters rename the free axes of outputs to no effect."""
    for position, (was, now) in enumerate(zip(before, after, strict=True)):
        axis = f"the axis {axis_name(was) or position}"
        if is_fixed(now) and not is_fixed(was):
            yield f"{axis} was frozen at {now}"
        elif is_fixed(was) and not is_fixed(now):
            yield f"{axis} is free"
        elif is_input and axis_name(was) and axis_name(now) and was != now:
            yield f"{axis} was renamed"
