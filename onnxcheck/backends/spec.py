"""The text that names a backend: `NAME[:key=value,...]`."""

import os
import re
from dataclasses import dataclass, replace

from onnxcheck.errors import InputError

LEVELS = ("none", "basic", "extended", "all")

_CHOICES = {"opt": LEVELS, "declare": ("f32", "tf32", "bf16", "f16")}
_OWN_KEYS = (
    "opt",
    "disable",
    "declare",
    "python",
    "precision",
    "ssh",
    "build",
    "threads",
    "provider",
    "package",
    "browser",
)
_NOT_THE_BACKENDS = ("python", "declare", "ssh", "build")
# All that a model file may say about a backend: these choose no program, library or file.
_STORABLE = {
    "opt": r"\w+",
    "disable": r"[\w+]+",
    "declare": r"\w+",
    "precision": r"\w+",
    "provider": "(?i:wasm|webgpu)",
}


@dataclass(frozen=True)
class Spec:
    name: str
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Spec":
        name, _, rest = (part.strip() for part in text.partition(":"))
        if not re.fullmatch(r"[\w.-]+", name):
            raise InputError(f"backend {text!r} does not have the form NAME[:key=value,...]")
        options: dict[str, str] = {}
        # A comma separates options only before a key, so values such as "AUTO:GPU,CPU" stay whole.
        for item in re.split(r",(?=\s*[\w.]+\s*=)", rest.rstrip(",")) if rest else ():
            key, equals, value = (part.strip() for part in item.partition("="))
            key = key.lower() if key.lower() in _OWN_KEYS else key
            if not (key and equals and value):
                raise InputError(f"backend {text!r}: {item!r} does not have the form key=value")
            if key in _CHOICES and (value := value.lower()) not in _CHOICES[key]:
                raise InputError(f"backend {text!r}: {key} must be one of {', '.join(_CHOICES[key])}")
            if key == "ssh" and not re.fullmatch(r"\w[\w.@:%/\[\]-]*", value):
                raise InputError(f"backend {text!r}: ssh must be a host, such as board or user@10.0.0.2")
            if key == "build" and not re.fullmatch(r"[0-9]{1,6}", value):
                raise InputError(f"backend {text!r}: build must be a whole number of seconds")
            options[key] = value
        return cls(name.lower().removesuffix("executionprovider"), tuple(options.items()))

    @classmethod
    def parse_stored(cls, text: str) -> "Spec":
        """Parses what an instrumented model says, which is data and not to be trusted."""
        spec = cls.parse(text)
        if spec != spec.storable():
            raise InputError(
                f"the model names the backend {text!r}, but may only store optimiser and precision "
                "settings; other options come from --candidate and --reference"
            )
        return spec

    def storable(self) -> "Spec":
        kept = (item for item in self.options if re.fullmatch(_STORABLE.get(item[0], "(?!)"), item[1]))
        return replace(self, options=tuple(kept))

    def get(self, key: str, default: str = "") -> str:
        return dict(self.options).get(key, default)

    @property
    def python(self) -> str:
        """The interpreter that runs the backend; empty for our own."""
        # Not through Path, which drops the "./" that keeps a name from being looked up in PATH.
        return self.get("python") if self.host else os.path.expanduser(self.get("python"))  # noqa: PTH111

    @property
    def host(self) -> str:
        """The machine that runs the backend, as ssh knows it; empty for this one."""
        return self.get("ssh")

    @property
    def is_elsewhere(self) -> bool:
        """Whether another interpreter than ours runs the backend."""
        return bool(self.python or self.host)

    @property
    def backend_options(self) -> dict[str, str]:
        """The options that go to the backend, and not to onnxcheck."""
        return {key: value for key, value in self.options if key not in _NOT_THE_BACKENDS}

    def setting(self, **options: str) -> "Spec":
        return replace(self, options=tuple({**dict(self.options), **options}.items()))

    def __str__(self) -> str:
        return f"{self.name}:{','.join(f'{key}={value}' for key, value in self.options)}".removesuffix(":")
