"""The commands. Each imports its job when it runs, so that `--help` is quick."""

from functools import partial
from pathlib import Path
from typing import Any

import click

import onnxcheck
from onnxcheck import defaults
from onnxcheck.cli import options as o
from onnxcheck.cli.output import Reporter, show


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="onnxcheck", message="onnxcheck %(version)s")
def app() -> None:
    """Finds the op that is wrong in an ONNX model, on which side, and why.

    Exit codes: 0 pass, 1 findings, 2 bad usage or input, 3 inconclusive, 4 a bug in onnxcheck.
    """


@app.command()
@click.argument("model", type=Path)
@o.backends
@o.inputs
@o.search
@o.steps
@o.gates
@o.selection
@o.tolerances
@o.baseline
@o.running
@o.reproducers
@o.flag("--anonymize", "Give reproducers neutral names and weights.")
@o.shrink_budget
@o.reports
def check(**options: Any) -> None:
    """Run every region on two backends, and explain what is wrong.

    MODEL is an .onnx file, or ONNX text.
    """
    options["accumulated_errors"] = options["html"] is not None
    _prepare(options).conclude(partial(onnxcheck.check, **options))


@app.command()
@click.argument("model", type=Path)
@click.option("--output", "-o", metavar="CHECKED", help="Where to write it.", type=Path, required=True)
@o.backends
@o.selection
@o.tolerances
@o.running
def rewrite(**options: Any) -> None:
    """Write the instrumented model: each region twice, joined by ParallelCheck."""
    from onnxcheck.backends.spec import Spec
    from onnxcheck.report.words import count, printable

    _prepare(options)
    joins = sum(node.op_type == "ParallelCheck" for node in onnxcheck.rewrite(**options).graph.all_nodes())
    sides = f"{options['candidate']} against {options['reference']}"
    print(printable(f"wrote {options['output']}: {count(joins, 'region')}, {sides}"))
    for side in ("candidate", "reference"):
        if (spec := Spec.parse(options[side])) != spec.storable():
            print(printable(f"it stores only {spec.storable()}; give --{side} {spec} to `onnxcheck run`"))


@app.command()
@click.argument("checked", type=Path)
@click.option("--output", "-o", metavar="OUT.npz", help="Save the outputs.", type=Path)
@o.one("--candidate", "BACKEND", "In place of the stored one.")
@o.one("--reference", "BACKEND", "In place of the stored one.")
@o.inputs
@o.running
@o.shrink_budget
@o.reports
def run(output: Path | None, **options: Any) -> None:
    """Run a model that `rewrite` wrote, report, and save its outputs."""
    from onnxcheck.cli.tensors import save_outputs

    def job(progress: Any) -> Any:
        report, outputs = onnxcheck.run(**options, progress=progress)
        if output is not None and len(outputs) == report.samples:
            save_outputs(output, outputs)
        elif output is not None:
            report.not_checked.append(f"{output} was not written, since the run stopped early")
        return report

    options["accumulated_errors"] = options["html"] is not None
    _prepare(options).conclude(job, output)


@app.command()
@click.argument("original", type=Path)
@click.argument("converted", type=Path)
@o.one("--candidate", "BACKEND", "Runs the converted model.", defaults.REFERENCE)
@o.one("--reference", "BACKEND", "Runs the original.", defaults.REFERENCE)
@o.inputs
@o.search
@o.steps
@o.gates
@o.many(
    "--map",
    "ORIGINAL=CONVERTED",
    "An input or output that was renamed. Repeatable.",
    lambda values: o.pairs("--map", values, r".+", "ORIGINAL=CONVERTED"),
    "names",
)
@o.many("--outputs", "A,B", "Measure errors at these outputs only.", o.split)
@o.one("--mask", "INPUT", "Leave out the positions where this input is 0.")
@o.one("--max-error", "X", "Fail above this relative L2 error, and find nodes to keep in float.", kind=float)
@o.tolerances
@o.baseline
@o.running
@o.reproducers
@o.reports
def compare(**options: Any) -> None:
    """Validate a conversion: find what it broke, and rank what it cost.

    ORIGINAL is an ONNX file, or a PyTorch module as net.py:build or package.module:build. That function returns
    the module, (module, args) or (module, args, kwargs).
    """
    _prepare(options).conclude(partial(onnxcheck.compare, **options))


@app.command()
@o.candidate
@o.many("--ops", "A,B", "Only these ops, or patterns as in 'pattern:*'.", o.split)
@o.many("--types", "float16,int64", "Only these element types.", o.split)
@o.many("--opsets", "13,18-21", "Only cases written for these opsets.", o.split)
@o.many("--cases", "ID", "Only this case; * is a wildcard. Repeatable.", o.split)
@o.one("--depth", "N", "N times as many seeds for each generator.", 1)
@o.flag("--list", "Print the ids of the chosen cases, and run nothing.")
@o.baseline
@o.one("--resume", "FILE", "Keep a journal here, and go on from it.", kind=Path)
@o.one("--jobs", "N", "Local processes. Default: one for each core.", kind=int)
@o.one("--scheduler", "ADDRESS", "Run on this Dask cluster.")
@o.running
@o.reproducers
@o.reports
def conformance(**options: Any) -> None:
    """Test a backend op by op: what it gets right, gets wrong, crashes on or hands back to the CPU."""
    from onnxcheck.cases.catalogue import CaseSelection

    if options.pop("list"):
        chosen = CaseSelection(*(options[name] for name in ("ops", "types", "opsets", "cases", "depth")))
        print("\n".join(case.id for case in chosen.cases()))
    else:
        _prepare(options).conclude(partial(onnxcheck.conformance, **options))


@app.command()
def backends() -> None:
    """List what runs here, and how to get what does not."""
    from onnxcheck.report.terminal import line

    for backend in onnxcheck.list_backends():
        state, style = ("yes", "green") if backend.available else ("no", "yellow")
        show(line(f"{backend.name:18}{state:5}", style, backend.detail))


def _prepare(options: dict[str, Any]) -> Reporter:
    """Acts on the options that the Python API does not have, and takes them out."""
    from onnxcheck.jobs.settings import import_plugins

    import_plugins(options.pop("plugins"))
    files = {name: options.pop(name, None) for name in ("json", "junit", "html")}
    return Reporter(files, options.pop("verbose", False))
