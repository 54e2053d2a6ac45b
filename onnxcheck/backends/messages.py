"""Reads the error messages of runtimes, which have no codes for what we need to know.

Outside a runtime's own backend file, this is the only code that looks at the words of a message.
"""

import re

_LONGEST = 600  # characters


def one_line(message: str) -> str:
    """Drops the status code and C++ source location that ONNX Runtime puts before what it has to say."""
    message = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+/(\w+\.(?:cc|h):\d+) [^(]*\(.*?\)( const)? ", "", message
    )
    return " ".join(message.split())[:_LONGEST]


def without_specifics(message: str) -> str:
    """Drops names, paths and sizes, so that two occurrences of one error read the same."""
    general = re.sub(r"'.*?'|\".*?\"|\(.*?\)|\S*[\d/]\S*", "", message)
    return " ".join(re.findall("[A-Za-z]+", general))


def tells_of_a_missing_library(last_words: str) -> bool:
    """Tells whether a process died for lack of a library. cuDNN aborts when a node first needs a part that is gone."""
    causes = r"Cannot load symbol|Could not load library|is in your library path|symbol lookup error"
    return bool(re.search(causes, last_words))


def is_about_an_unknown_op(message: str) -> bool:
    """Tells whether ONNX Runtime refused a model for an op that it has never heard of."""
    return "not a registered" in message


def lacks_the_op(message: str, op_type: str) -> bool:
    """Tells whether ONNX Runtime has no definition of this op, in a domain that it knows."""
    return f"No Op registered for {op_type} " in message


def too_new_opset(message: str) -> tuple[str, str, str] | None:
    """Returns the domain, the model's opset and the latest supported one, if the message is about that."""
    found = re.search(r"Opset (\d+) is under development.*domain (\S+) is till opset (\d+)", message)
    return found and (found[2], found[1], found[3])


def names_in(message: str) -> list[str]:
    """Returns what a message quotes or brackets, and so may be the name of a node or a tensor. Nodes come first."""
    patterns = (
        r"Name:'(.*?)'",
        r"Name: (\S+) OpType",
        r"[Nn]ode:? ?\((.*?)\)",
        r"node[ _]name: ([^\s,)]+)",
        r"'(.*?)'",
        r'"(.*?)"',
        r"\(([^()]*)\)",
    )
    return [name for pattern in patterns for name in re.findall(pattern, message) if name]
