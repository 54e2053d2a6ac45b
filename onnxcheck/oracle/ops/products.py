"""Matrix products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxcheck.numerics.interval import Interval
from onnxcheck.oracle.arithmetic import current
from onnxcheck.oracle.bounds import broadcast_shape, dot, increasing, moved, require, total
from onnxcheck.oracle.ops.activations import parameter
from onnxcheck.oracle.ops.elementwise import add, integer_op, mul
from onnxcheck.oracle.registry import InvalidInputs, NoOracle, Unspecified, kernel


def product(
    multiply: Callable[..., Any], a: Interval, b: Interval, terms: int, bias: Interval | None = None
) -> Interval:
    """`dot`, for integers too."""
    if a.is_float:
        return dot(multiply, a, b, terms, bias)
    if not (a.is_exact and b.is_exact):
        raise NoOracle("a product of integers that depend on rounding")
    result = integer_op(multiply, a, b, through=increasing)
    return result if bias is None else add(result, bias)


@kernel("MatMul")
def matmul(a: Interval, b: Interval) -> Interval:
    require(a.ndim and b.ndim and a.shape[-1] == b.shape[-min(2, b.ndim)], f"{a.shape} times {b.shape}")
    broadcast_shape(a.shape[:-2], b.shape[:-2])
    return product(np.matmul, a, b, a.shape[-1])


@kernel("Gemm", since=7)
def gemm(
    a: Interval,
    b: Interval,
    c: Interval | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int = 13,
) -> Interval:
    require(b.ndim == 2 and (a.ndim == 2 or (a.ndim and opset >= 29)), "Gemm takes matrices")
    a = moved(np.matrix_transpose, a) if transA and a.ndim > 1 else a
    b = moved(np.transpose, b) if transB else b
    require(a.shape[-1] == b.shape[0], f"{a.shape} times {b.shape}")
    shape = (*a.shape[:-1], b.shape[1])
    require(c is None or broadcast_shape(c.shape, shape) == shape, "the bias is larger than the product")
    if not a.is_float and (alpha % 1 or beta % 1):
        raise Unspecified("the spec does not say how a scaled product rounds to an integer")
    if c is not None and beta == 0:
        if opset < 29 and not np.isfinite(c.value).all():
            raise NoOracle("BLAS does not read a bias that is scaled by zero, and the formula does")
        c = None
    if alpha != 1:
        a = mul(a, parameter(alpha, a))
    if c is not None and beta != 1:
        c = mul(c, parameter(beta, c))
    return product(np.matmul, a, b, a.shape[-1], c)


@kernel("Einsum")
def einsum(*xs: Interval, equation: str) -> Interval:
    equation = equation.replace(" ", "")
    sides, arrow, output = equation.partition("->")
    terms, letters = sides.split(","), sides.replace(",", "").replace(".", "")
    require(len(terms) == len(xs), f"{equation} does not have {len(xs)} operands")
    if not arrow:
        output = "..." * ("..." in sides) + "".join(
            sorted(each for each in letters if letters.count(each) == 1)
        )
    if "..." in sides and "..." not in output:
        raise NoOracle("the oracle does not sum over an ellipsis")

    # Operands join one at a time, each step keeping the letters that are still needed.
    result, held = xs[0], terms[0]
    if len(xs) == 1:
        add_up, count = _contraction([held], output, result)
        if count == 1:
            return moved(add_up, result)
        return (
            total(add_up, result, count)
            if result.is_float
            else integer_op(add_up, result, through=increasing)
        )
    current().fused |= len(xs) > 2
    for index in range(1, len(xs)):
        joined, needed = held + terms[index], output + "".join(terms[index + 1 :])
        kept = "..." * ("..." in joined) + "".join(sorted(set(joined) & set(needed) - {"."}))
        kept = output if index == len(xs) - 1 else kept
        multiply, count = _contraction([held, terms[index]], kept, result, xs[index])
        result, held = product(multiply, result, xs[index], count), kept
    return result


def _contraction(terms: list[str], output: str, *xs: Interval) -> tuple[Callable[..., Any], int]:
    """The contraction as a function of arrays, and how many terms it sums for each result."""
    lengths: dict[str, int] = {}
    for term, x in zip(terms, xs, strict=True):
        head, _, tail = term.partition("...")
        for letter, length in [
            *zip(head, x.shape, strict=False),
            *zip(tail[::-1], x.shape[::-1], strict=False),
        ]:
            lengths[letter] = broadcast_shape((length,), (lengths.get(letter, 1),))[0]

    def contract(*arrays: Any) -> Any:
        try:
            return np.einsum(f"{','.join(terms)}->{output}", *arrays, optimize=len(arrays) > 1)
        except ValueError as error:
            raise InvalidInputs(str(error)) from None

    return contract, math.prod(length for letter, length in lengths.items() if letter not in output)
