"""The commands. Each imports its job when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from onnxcheck import defaults
from onnxcheck.cli import options as o
from onnxcheck.cli.compare import compare
from onnxcheck.cli.conformance import conformance

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file, or ONNX text.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("onnxcheck", version("onnxcheck"))
        raise typer.Exit


@app.callback()
def onnxcheck(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Finds the op that is wrong in an ONNX model, on which side, and why.

    Exit codes: 0 pass, 1 findings, 2 bad usage or input, 3 inconclusive, 4 a bug in onnxcheck.
    """


@app.command()
def check(
    model: Model,
    candidate: o.Candidate = defaults.CANDIDATE,
    reference: o.Reference = defaults.REFERENCE,
    inputs: o.Inputs = None,
    dim: o.Dims = None,
    shape: o.Shapes = None,
    seed: o.Seed = 0,
    regions: o.Regions = "auto",
    nodes: o.Nodes = None,
    ops: o.Ops = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    fail_fast: o.FailFast = False,
    timeout: o.Timeout = defaults.TIMEOUT,
    plugin: o.Plugins = None,
    custom_ops: o.CustomOps = None,
    reproducers: o.Reproducers = None,
    anonymize: o.Anonymize = False,
    shrink_budget: o.ShrinkBudget = defaults.SHRINK_BUDGET,
    json: o.Json = None,
    junit: o.Junit = None,
    html: o.Html = None,
    verbose: o.Verbose = False,
) -> None:
    """Run every region on two backends, and explain what is wrong."""
    from onnxcheck.cli.output import Reporter
    from onnxcheck.jobs import api
    from onnxcheck.jobs.settings import import_plugins

    reporter = Reporter({"json": json, "junit": junit, "html": html}, verbose)
    import_plugins(plugin or ())
    reporter.conclude(
        lambda progress: api.check(
            model,
            inputs,
            candidate=candidate,
            reference=reference,
            dims=o.parse_dims(dim),
            shapes=o.parse_shapes(shape),
            seed=seed,
            regions=regions,
            nodes=nodes or (),
            ops=o.split(ops),
            atol=atol,
            rtol=rtol,
            fail_fast=fail_fast,
            timeout=timeout,
            custom_ops=custom_ops or (),
            reproducers=reproducers,
            anonymize=anonymize,
            shrink_budget=shrink_budget,
            accumulated_errors=html is not None,
            progress=progress,
        )
    )


@app.command()
def rewrite(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="CHECKED", help="Where to write it.")],
    candidate: o.Candidate = defaults.CANDIDATE,
    reference: o.Reference = defaults.REFERENCE,
    regions: o.Regions = "auto",
    nodes: o.Nodes = None,
    ops: o.Ops = None,
    atol: o.Atol = None,
    rtol: o.Rtol = None,
    fail_fast: o.FailFast = False,
    timeout: o.Timeout = defaults.TIMEOUT,
    plugin: o.Plugins = None,
    custom_ops: o.CustomOps = None,
) -> None:
    """Write the instrumented model: each region twice, joined by ParallelCheck."""
    from onnxcheck.backends.spec import Spec
    from onnxcheck.jobs import api
    from onnxcheck.jobs.settings import import_plugins
    from onnxcheck.report.words import count, printable

    import_plugins(plugin or ())
    checked = api.rewrite(
        model,
        output,
        candidate=candidate,
        reference=reference,
        regions=regions,
        nodes=nodes or (),
        ops=o.split(ops),
        atol=atol,
        rtol=rtol,
        fail_fast=fail_fast,
        timeout=timeout,
        custom_ops=custom_ops or (),
    )
    joins = sum(node.op_type == "ParallelCheck" for node in checked.graph.all_nodes())
    print(printable(f"wrote {output}: {count(joins, 'region')}, {candidate} against {reference}"))
    for flag, spec in (("--candidate", Spec.parse(candidate)), ("--reference", Spec.parse(reference))):
        if spec != spec.storable():
            print(printable(f"it stores only {spec.storable()}; give {flag} {spec} to `onnxcheck run`"))


@app.command()
def run(
    checked: Annotated[Path, typer.Argument(metavar="CHECKED", help="A model that `rewrite` wrote.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    candidate: Annotated[
        str | None, o.option("--candidate", "BACKEND", "In place of the stored one.")
    ] = None,
    reference: Annotated[
        str | None, o.option("--reference", "BACKEND", "In place of the stored one.")
    ] = None,
    inputs: o.Inputs = None,
    dim: o.Dims = None,
    shape: o.Shapes = None,
    seed: o.Seed = 0,
    fail_fast: o.FailFast = False,
    timeout: o.Timeout = defaults.TIMEOUT,
    plugin: o.Plugins = None,
    custom_ops: o.CustomOps = None,
    shrink_budget: o.ShrinkBudget = defaults.SHRINK_BUDGET,
    json: o.Json = None,
    junit: o.Junit = None,
    html: o.Html = None,
    verbose: o.Verbose = False,
) -> None:
    """Run an instrumented model, report, and save its outputs."""
    from onnxcheck.cli.output import Reporter, save_outputs
    from onnxcheck.jobs import api
    from onnxcheck.jobs.settings import import_plugins

    def job(progress: Any) -> Any:
        report, outputs = api.run(
            checked,
            inputs,
            candidate=candidate,
            reference=reference,
            dims=o.parse_dims(dim),
            shapes=o.parse_shapes(shape),
            seed=seed,
            fail_fast=fail_fast,
            timeout=timeout,
            custom_ops=custom_ops or (),
            shrink_budget=shrink_budget,
            accumulated_errors=html is not None,
            progress=progress,
        )
        if output is not None and len(outputs) == report.samples:
            save_outputs(output, outputs)
        elif output is not None:
            report.not_checked.append(f"{output} was not written, since the run stopped early")
        return report

    import_plugins(plugin or ())
    Reporter({"json": json, "junit": junit, "html": html}, verbose).conclude(job, output)


app.command()(compare)
app.command()(conformance)


@app.command()
def backends() -> None:
    """List what runs here, and how to get what does not."""
    from onnxcheck.cli.output import show
    from onnxcheck.jobs.availability import list_backends
    from onnxcheck.report.terminal import line

    for backend in list_backends():
        state, style = ("yes", "green") if backend.available else ("no", "yellow")
        show(line(f"{backend.name:18}{state:5}", style, backend.detail))
