"""The options that commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxcheck.errors import InputError


def option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, **settings)


Candidate = Annotated[
    str, option("--candidate", "BACKEND", "The backend under test, as NAME[:key=value,...].")
]
Reference = Annotated[str, option("--reference", "BACKEND", "The backend to compare with.")]
Inputs = Annotated[
    list[str] | None,
    option(
        "--inputs",
        "[NAME=]PATH",
        "An .npz, .npy, .bin, Polygraphy JSON or folder. Repeatable. Default: generated.",
    ),
]
Dims = Annotated[list[str] | None, option("--dim", "NAME=N", "The size of a named dimension.")]
Shapes = Annotated[list[str] | None, option("--shape", "INPUT=1x3x224x224", "The shape of an input.")]
Seed = Annotated[int, option("--seed", "N", "For generated inputs.")]
Regions = Annotated[
    str, option("--regions", "auto|node", "Cut where the optimiser cuts, or after every node.")
]
Nodes = Annotated[
    list[str] | None, option("--nodes", "NAME", "Check only regions with this node; * is a wildcard.")
]
Ops = Annotated[list[str] | None, option("--ops", "A,B", "Check only these op types.")]
Atol = Annotated[
    float | None, option("--atol", "X", "A fixed absolute tolerance, in place of derived bounds.")
]
Rtol = Annotated[
    float | None, option("--rtol", "X", "A fixed relative tolerance, in place of derived bounds.")
]
FailFast = Annotated[bool, option("--fail-fast", None, "Stop at the first finding.")]
Timeout = Annotated[float, option("--timeout", "SECONDS", "For one region or case.")]
Plugins = Annotated[
    list[str] | None, option("--plugin", "MODULE", "A module or .py file with @onnx_op kernels.")
]
CustomOps = Annotated[
    list[Path] | None, option("--custom-ops", "LIBRARY", "A compiled op library, for both sides.")
]
Reproducers = Annotated[Path | None, option("--reproducers", "DIR", "Write a bug report for each finding.")]
Anonymize = Annotated[bool, option("--anonymize", None, "Give reproducers neutral names and weights.")]
ShrinkBudget = Annotated[float, option("--shrink-budget", "SECONDS", "The time for explaining findings.")]
Json = Annotated[Path | None, option("--json", "FILE", "Write the report as JSON.")]
Junit = Annotated[Path | None, option("--junit", "FILE", "Write the report as JUnit XML.")]
Html = Annotated[Path | None, option("--html", "FILE", "Write the report as one self-contained page.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="List every place, note and unchecked node.")]


def split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def parse_dims(values: list[str] | None) -> dict[str, int]:
    return {name: int(size) for name, size in _pairs("--dim", values, r"\d+", "NAME=N")}


def parse_shapes(values: list[str] | None) -> dict[str, list[int]]:
    pairs = _pairs("--shape", values, r"\[?(\d+( *[xX,] *\d+)*)?\]?", "INPUT=1x3x224x224")
    return {name: [int(size) for size in re.findall(r"\d+", shape)] for name, shape in pairs}


def parse_names(values: list[str] | None) -> dict[str, str]:
    return dict(_pairs("--map", values, r".+", "ORIGINAL=CONVERTED"))


def _pairs(flag: str, values: list[str] | None, pattern: str, form: str) -> list[tuple[str, str]]:
    pairs = [value.rpartition("=") for value in values or ()]
    for name, equals, text in pairs:
        if not name or not re.fullmatch(pattern, text.strip()):
            raise InputError(f"{flag} {name}{equals}{text}: must have the form {form}")
    return [(name, text) for name, _, text in pairs]
