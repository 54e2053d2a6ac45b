"""The public surface is a promise. data/public_api.txt lists it: add lines with care, and never remove one."""

import inspect
import re

import click
import msgspec
from helpers import DATA

import onnxcheck
from onnxcheck import cli, testing
from onnxcheck.cli.commands import app
from onnxcheck.cli.output import EXIT_CODES
from onnxcheck.custom_ops.registry import DOMAIN, registered


def parameters(name, function):
    """One line for the positional parameters, whose order matters, and one for each keyword."""
    positional, keywords = [], []
    for parameter in inspect.signature(function).parameters.values():
        text = re.sub(r"<.*>", "...", str(parameter.replace(annotation=parameter.empty)))
        (keywords if parameter.kind is parameter.KEYWORD_ONLY else positional).append(text)
    yield f"{name}({', '.join(positional)})"
    yield from (f"{name}(*, {text})" for text in keywords)


def members(name, cls):
    yield f"class {name}({', '.join(x.__name__ for x in cls.__mro__ if x.__module__ == 'builtins')})"
    for attribute, member in vars(cls).items():
        if inspect.isfunction(member) and (attribute == "__init__" or not attribute.startswith("_")):
            yield from parameters(f"{name}.{attribute}", member)
    yield from (f"{name}.{x}" for x in inspect.get_annotations(cls))


def python_surface():
    for module in (onnxcheck, testing):
        for name in module.__all__:
            item = getattr(module, name)
            describe = members if inspect.isclass(item) else parameters
            yield from describe(f"{module.__name__}.{name}", item)


def report_surface(kind, path="report"):
    """The path of every field of the JSON report."""
    for inner in [*getattr(kind, "types", ()), getattr(kind, "item_type", None)]:
        if inner is not None:
            yield from report_surface(inner, path)
    for field in getattr(kind, "fields", ()):
        yield f"{path}.{field.name}"
        yield from report_surface(field.type, f"{path}.{field.name}")


def command_line_surface():
    for name, command in app.commands.items():
        arguments = [x.name.upper() for x in command.params if isinstance(x, click.Argument)]
        yield " ".join(["onnxcheck", name, *arguments])
        for option in (x for x in command.params if isinstance(x, click.Option)):
            value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
            given = isinstance(option.default, str | int | float) and not option.is_flag
            yield f"onnxcheck {name} {'/'.join(option.opts)}{value}{f' = {option.default}' if given else ''}"
    codes = EXIT_CODES | {"bad input": cli.BAD_INPUT, "bug": cli.BUG, "interrupted": cli.INTERRUPTED}
    yield from (f"exit {code}: {meaning}" for meaning, code in codes.items())


def custom_op_surface():
    onnxcheck.get_library_path()
    for op in registered():
        if op.domain == DOMAIN and op.kernel.__module__.startswith("onnxcheck."):
            yield from parameters(f"op {op.op_type}", op.kernel)


def surface():
    report = report_surface(msgspec.inspect.type_info(onnxcheck.Report))
    return sorted({*python_surface(), *report, *command_line_surface(), *custom_op_surface()})


def test_every_promise_is_kept_and_every_new_one_is_listed():
    promised = (DATA / "public_api.txt").read_text().splitlines()
    assert sorted(set(promised) - set(surface())) == [], "these were released, and are gone or changed"
    assert sorted(set(surface()) - set(promised)) == [], "these are new; list them in data/public_api.txt"
