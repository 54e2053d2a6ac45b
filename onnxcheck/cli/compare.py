"""The `compare` command."""

from pathlib import Path
from typing import Annotated

import typer

from onnxcheck import defaults
from onnxcheck.cli import options as o

Names = Annotated[
    list[str] | None,
    o.option("--map", "ORIGINAL=CONVERTED", "An input or output that was renamed. Repeatable."),
]
Outputs = Annotated[list[str] | None, o.option("--outputs", "A,B", "Measure errors at these outputs only.")]
Mask = Annotated[str | None, o.option("--mask", "INPUT", "Leave out the positions where this input is 0.")]
MaxError = Annotated[
    float | None,
    o.option(
        "--max-error", "X", "Fail above this relative L2 error in an output, and find nodes to keep in float."
    ),
]


def compare(
    original: Annotated[Path, typer.Argument(metavar="ORIGINAL", help="The model before the conversion.")],
    converted: Annotated[Path, typer.Argument(metavar="CONVERTED", help="The model after it.")],
    candidate: Annotated[
        str, o.option("--candidate", "BACKEND", "Runs the converted model.")
    ] = defaults.REFERENCE,
    reference: Annotated[str, o.option("--reference", "BACKEND", "Runs the original.")] = defaults.REFERENCE,
    inputs: o.Inputs = None,
    dim: o.Dims = None,
    shape: o.Shapes = None,
    seed: o.Seed = 0,
    names: Names = None,
    outputs: Outputs = None,
    mask: Mask = None,
    max_error: MaxError = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    fail_fast: o.FailFast = False,
    timeout: o.Timeout = defaults.TIMEOUT,
    plugin: o.Plugins = None,
    custom_ops: o.CustomOps = None,
    json: o.Json = None,
    junit: o.Junit = None,
    html: o.Html = None,
    verbose: o.Verbose = False,
) -> None:
    """Validate a conversion: find what it broke, and rank what it cost."""
    from onnxcheck.cli.output import Reporter
    from onnxcheck.jobs.conversion import api
    from onnxcheck.jobs.settings import import_plugins

    reporter = Reporter({"json": json, "junit": junit, "html": html}, verbose)
    import_plugins(plugin or ())
    reporter.conclude(
        lambda progress: api.compare(
            original,
            converted,
            inputs,
            candidate=candidate,
            reference=reference,
            dims=o.parse_dims(dim),
            shapes=o.parse_shapes(shape),
            seed=seed,
            names=o.parse_names(names),
            outputs=o.split(outputs),
            mask=mask,
            max_error=max_error,
            atol=atol,
            rtol=rtol,
            fail_fast=fail_fast,
            timeout=timeout,
            custom_ops=custom_ops or (),
            progress=progress,
        )
    )
