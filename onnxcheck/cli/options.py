"""The options of the commands. Each yields the keyword argument of the same meaning in the Python API."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from onnxcheck import defaults
from onnxcheck.errors import InputError

Decorator = Callable[[Any], Any]


def one(flag: str, metavar: str, text: str, default: Any = None, kind: Any = None) -> Decorator:
    return click.option(flag, metavar=metavar, help=text, default=default, type=kind, show_default=True)


def many(
    flag: str, metavar: str, text: str, parse: Callable[[Sequence[str]], Any] = list, name: str = ""
) -> Decorator:
    names = [flag, name] if name else [flag]
    return click.option(*names, metavar=metavar, help=text, multiple=True, callback=lambda *x: parse(x[-1]))


def flag(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, help=text)


def together(*options: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def split(values: Sequence[str]) -> list[str]:
    return [part.strip() for value in values for part in value.split(",") if part.strip()]


def pairs(flag: str, values: Sequence[str], pattern: str, form: str) -> dict[str, str]:
    parts = [value.rpartition("=") for value in values]
    for name, equals, text in parts:
        if not name or not re.fullmatch(pattern, text.strip()):
            raise InputError(f"{flag} {name}{equals}{text}: must have the form {form}")
    return {name: text for name, _, text in parts}


def _feedback(values: Sequence[str]) -> dict[str, str]:
    feedback = pairs("--feedback", values, r".+", "OUTPUT=INPUT")
    if len(feedback) < len(set(values)):
        raise InputError("--feedback: an output can be fed back to one input only")
    return feedback


def _dims(values: Sequence[str]) -> dict[str, int]:
    return {name: int(size) for name, size in pairs("--dim", values, r"\d+", "NAME=N").items()}


def _shapes(values: Sequence[str]) -> dict[str, list[int]]:
    shapes = pairs("--shape", values, r"\[?(\d+( *[xX,] *\d+)*)?\]?", "INPUT=1x3x224x224")
    return {name: [int(size) for size in re.findall(r"\d+", shape)] for name, shape in shapes.items()}


candidate = one(
    "--candidate", "BACKEND", "The backend under test, as NAME[:key=value,...].", defaults.CANDIDATE
)
backends = together(
    candidate, one("--reference", "BACKEND", "The backend to compare with.", defaults.REFERENCE)
)
inputs = together(
    many(
        "--inputs",
        "[NAME=]PATH",
        "An .npz, .npy, .bin, Polygraphy JSON or folder. Repeatable. Default: generated.",
        lambda paths: list(paths) or None,
    ),
    many("--dim", "NAME=N", "The size of a named dimension.", _dims, "dims"),
    many("--shape", "INPUT=1x3x224x224", "The shape of an input.", _shapes, "shapes"),
    one("--seed", "N", "For generated inputs.", 0),
)
search = together(
    click.option(
        "--search/--no-search",
        default=None,
        help="Look for inputs that show a fault. Default: on, unless inputs or steps are given.",
    ),
    one("--search-budget", "SECONDS", "For that search.", defaults.SEARCH_BUDGET, float),
)
steps = together(
    one(
        "--generate",
        "N",
        "Run a language model for N greedy steps, or a --feedback loop for N steps.",
        kind=int,
    ),
    one("--prompt", "TEXT", "Its prompt, with the tokenizer.json beside the model."),
    many(
        "--feedback",
        "OUTPUT=INPUT",
        "State that each step hands to the next. Repeatable.",
        _feedback,
    ),
)
gates = together(
    one("--min-top1", "SHARE", "Fail if fewer tokens, or best classes, agree.", kind=float),
    one("--min-top5", "SHARE", "Fail if fewer best classes are among the candidate's best five.", kind=float),
    one("--min-cosine", "X", "Fail if an embedding has a lower cosine.", kind=float),
    one("--max-kl", "NATS", "Fail above this mean KL divergence of the next token.", kind=float),
    one("--min-same-steps", "N", "Fail if a token differs before this step.", kind=int),
)
selection = together(
    one("--regions", "auto|node", "Cut where the optimiser cuts, or after every node.", "auto"),
    many("--nodes", "NAME", "Check only regions with this node; * is a wildcard."),
    many("--ops", "A,B", "Check only these op types.", split),
)
tolerances = together(
    one("--atol", "X", "A fixed absolute tolerance, in place of derived bounds.", kind=float),
    one("--rtol", "X", "A fixed relative tolerance, in place of derived bounds.", kind=float),
)
running = together(
    flag("--fail-fast", "Stop at the first finding."),
    one("--timeout", "SECONDS", "For one region or case.", defaults.TIMEOUT, float),
    many("--plugin", "MODULE", "A module or .py file with @onnx_op kernels.", name="plugins"),
    many("--custom-ops", "LIBRARY", "A compiled op library, for both sides."),
)
baseline = together(
    one("--baseline", "FILE", "Known failures, which do not fail the run.", kind=Path),
    one("--write-baseline", "FILE", "Write the failures as a baseline.", kind=Path),
)
reproducers = one("--reproducers", "DIR", "Write a bug report for each finding.", kind=Path)
shrink_budget = one("--shrink-budget", "SECONDS", "For explaining findings.", defaults.SHRINK_BUDGET, float)
reports = together(
    one("--json", "FILE", "Write the report as JSON.", kind=Path),
    one("--junit", "FILE", "Write the report as JUnit XML.", kind=Path),
    one("--html", "FILE", "Write the report as one self-contained page.", kind=Path),
    click.option("--verbose", "-v", is_flag=True, help="List every finding, place, note and unchecked node."),
)
