"""Turns a prompt into tokens and tokens into text, with the `tokenizer.json` that lies beside a model."""

import importlib.util
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from onnxcheck.errors import InputError
from onnxcheck.files import protect
from onnxcheck.numerics.dtypes import Array

_FILE = "tokenizer.json"


class Tokenizer:
    """One such file."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        protect([path])
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path}: {error}") from error
        self._tokenizer.no_padding()

    def encode(self, text: str) -> Array:
        """Returns a batch of one sequence."""
        if not (ids := self._tokenizer.encode(text).ids):
            raise InputError("--prompt: the text has no token")
        return np.array([ids], np.int64)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text, with its special tokens."""
        return self._tokenizer.decode(list(map(int, ids)), skip_special_tokens=False)


def find_tokenizer(models: Iterable[object], *, is_needed: bool) -> Tokenizer | None:
    """Looks beside each model that is a path, and one folder up if it lies in `onnx/`."""
    folders = [Path(model).absolute().parent for model in models if isinstance(model, str | Path)]
    folders += [folder.parent for folder in folders if folder.name == "onnx"]
    path = next((folder / _FILE for folder in folders if (folder / _FILE).is_file()), None)
    if path and importlib.util.find_spec("tokenizers"):
        with suppress(*() if is_needed else (InputError,)):  # the text is only a help
            return Tokenizer(path)
    if is_needed and path:
        raise InputError("--prompt needs the package tokenizers: pip install tokenizers")
    if is_needed:
        raise InputError(f"--prompt needs a {_FILE} beside the model; or give input_ids with --inputs")
    return None
