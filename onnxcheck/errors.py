"""Exceptions. A crash, a timeout or an unsupported op is a result, and travels in a record instead."""


class InputError(ValueError):
    """Bad usage or input. The message names the file or option, and the cause."""
