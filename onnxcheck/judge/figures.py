"""Measures outputs in the terms that people decide by: tokens, classes and embeddings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from onnxcheck.backends.base import Value
from onnxcheck.findings import OutputError
from onnxcheck.graph.region import name_of
from onnxcheck.numerics.dtypes import Array, is_float_tensor

_TOP = 5
_CLASS_WORDS = re.compile("logit|prob|score|class|pred", re.IGNORECASE)
_EMBEDDING_WORDS = re.compile("embed|hidden|feat|pool", re.IGNORECASE)
_CLASS_OPS = ("Softmax", "LogSoftmax", "Gemm", "MatMul")
_EMBEDDING_OPS = ("LayerNormalization", "SkipLayerNormalization", "LpNormalization", "ReduceMean", "Div")
_PASSING_OPS = ("Add", "Cast", "Flatten", "Identity", "Reshape", "Squeeze")


@dataclass
class TokenTally:
    """The steps of one generation. For each, `right` and `got` have the best token of every sequence."""

    right: list[Array] = field(default_factory=list)
    got: list[Array] = field(default_factory=list)
    divergences: list[Array] = field(default_factory=list)  # KL(reference, candidate), in nats

    @classmethod
    def joined(cls, tallies: Sequence["TokenTally"]) -> "TokenTally":
        """Returns the steps of all, one after the other."""
        parts = ((x.right, x.got, x.divergences) for x in tallies)
        return cls(*([step for each in lists for step in each] for lists in zip(*parts, strict=True)))

    @np.errstate(all="ignore")
    def add(self, right: Array, got: Array) -> None:
        """Takes the logits of one step, as [sequences, vocabulary]."""
        p, q = _log_softmax(right), _log_softmax(got)
        self.right.append(right.argmax(-1))
        self.got.append(np.where(np.isnan(q).any(-1) & ~np.isnan(p).any(-1), -1, got.argmax(-1)))
        terms = np.where(np.exp(p) > 0, np.exp(p) * (p - q), 0)
        self.divergences.append(np.nan_to_num(terms.sum(-1), nan=np.inf, posinf=np.inf).clip(0))

    @property
    def top1_agreement(self) -> float:
        """The share of the tokens that both sides would have chosen."""
        return float((np.concatenate(self.right) == np.concatenate(self.got)).mean())

    @property
    def kl(self) -> float:
        """The mean divergence."""
        return float(np.concatenate(self.divergences).mean())

    @property
    def same_steps(self) -> int:
        """How many steps come before the first at which the sides choose other tokens."""
        differing = (at for at, (x, y) in enumerate(zip(self.right, self.got, strict=True)) if (x != y).any())
        return next(differing, len(self.right))


@dataclass
class _Rows:
    """The rows of one output, along its last axis."""

    count: int = 0
    top1: int = 0
    top5: int = 0
    cosine: float = 1.0


class Figures:
    """The class scores and the embeddings among a model's outputs, over all samples."""

    def __init__(self, classes: Iterable[str], embeddings: Iterable[str], mask: str | None = None) -> None:
        self.classes, self.embeddings, self._mask = list(classes), list(embeddings), mask
        self._rows: dict[str, _Rows] = {}

    @classmethod
    def of(
        cls,
        outputs: Sequence[ir.Value],
        mask: str | None = None,
        *,
        classes: bool = False,
        embeddings: bool = False,
    ) -> "Figures":
        """Sorts outputs by their names and last ops. If a kind is asked for and none has it, all are taken for it."""
        kinds = {name_of(value): _holds_classes(value) for value in outputs}
        scores, vectors = ([name for name, kind in kinds.items() if kind is each] for each in (True, False))
        return cls(scores or (kinds if classes else ()), vectors or (kinds if embeddings else ()), mask)

    def blank(self) -> "Figures":
        """Returns figures of the same outputs that have seen no sample."""
        return Figures(self.classes, self.embeddings, self._mask)

    @np.errstate(all="ignore")
    def add(self, right: Mapping[str, Value], got: Mapping[str, Value], feeds: Mapping[str, Value]) -> None:
        """Takes the outputs of one sample."""
        for name in dict.fromkeys([*self.classes, *self.embeddings]):
            one: Value = right.get(name)
            other: Value = got.get(name)
            if not (is_float_tensor(one) and one.ndim and one.size and one.shape[-1] > 1):
                continue
            other = other if np.shape(other) == one.shape else np.full_like(one, np.nan)
            kept = np.asarray(feeds[self._mask]) != 0 if self._mask and self._mask in feeds else None
            if kept is not None and one.shape[:-1] == kept.shape:
                one, other = one[kept], other[kept]
            self._add_rows(name, *(x.reshape(-1, x.shape[-1]).astype(np.float32) for x in (one, other)))

    def lowest(self) -> dict[str, float]:
        """Returns each figure of the output that has the lowest, by the names of the report's fields."""
        records = self.added_to([OutputError(output=name, relative_error=None) for name in self._rows])
        figures = {
            x: [getattr(each, x) for each in records]
            for x in ("top1_agreement", "top5_agreement", "min_cosine")
        }
        known = {name: [x for x in values if x is not None] for name, values in figures.items()}
        return {name: min(values) for name, values in known.items() if values}

    def added_to(self, records: Iterable[OutputError]) -> list[OutputError]:
        """Returns the records of the outputs with their figures."""
        completed = []
        for record in records:
            if (rows := self._rows.get(record.output)) and record.output in self.classes:
                record = replace(
                    record, top1_agreement=rows.top1 / rows.count, top5_agreement=rows.top5 / rows.count
                )
            if rows and record.output in self.embeddings:
                record = replace(record, min_cosine=rows.cosine)
            completed.append(record)
        return completed

    def _add_rows(self, name: str, right: Array, got: Array) -> None:
        usable = ~np.isnan(right).any(1)
        right, got = right[usable], got[usable]
        if not len(right):
            return
        rows, best = self._rows.setdefault(name, _Rows()), right.argmax(1)
        is_a_number = ~np.isnan(got).any(1)
        rows.count += len(right)
        rows.top1 += int(((got.argmax(1) == best) & is_a_number).sum())
        rivals = (got >= got[np.arange(len(got)), best, None]).sum(1)
        rows.top5 += int((((rivals <= _TOP) | (got.argmax(1) == best)) & is_a_number).sum())
        if name in self.embeddings:
            dot, one, other = (
                np.einsum("ij,ij->i", x, y, dtype=np.float64)
                for x, y in ((right, got), (right, right), (got, got))
            )
            cosines = np.where((right == got).all(1), 1, np.nan_to_num(dot / np.sqrt(one * other)))
            rows.cosine = min(rows.cosine, float(cosines.min()))


def _holds_classes(value: ir.Value) -> bool | None:
    """Returns true for class scores, false for an embedding, and None for anything else."""
    if value.shape is not None and len(value.shape) not in (2, 3):
        return None
    for words, answer in ((_EMBEDDING_WORDS, False), (_CLASS_WORDS, True)):
        if words.search(name_of(value)):
            return answer
    node = value.producer()
    while node and node.op_type in _PASSING_OPS:
        node = next((x.producer() for x in node.inputs if x and x.const_value is None), None)
    op_type = node.op_type if node else ""
    return True if op_type in _CLASS_OPS else False if op_type in _EMBEDDING_OPS else None


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
