"""Writes the page of a reproducer, for a backend that runs in a browser."""

import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from string import Template

from onnxcheck.backends.worker import Worker

_OF_THIS_MACHINE = ("package", "browser")


def write_page(folder: Path, backend: Worker, model: str, data: str, **settings: object) -> None:
    """Writes index.html, which runs the file `model` on the inputs in the folder `data`, if the backend is `web`."""
    if backend.spec.name != "web":
        return
    options = {
        key: value for key, value in backend.spec.backend_options.items() if key not in _OF_THIS_MACHINE
    }
    literal = json.dumps({"model": model, "data": data, "options": options, **settings})
    template = Template((files(__package__) / "templates/page.txt").read_text("utf-8"))
    (folder / "index.html").write_text(template.substitute(settings=literal.replace("<", "\\u003c")), "utf-8")


def how_to_open(backend: Worker) -> Mapping[str, list[str]]:
    """Returns the README's section on the page, if there is one."""
    if backend.spec.name != "web":
        return {}
    commands = [
        f"npm install --prefix . onnxruntime-web@{backend.versions['onnxruntime-web']}",
        "python -m http.server --bind 127.0.0.1",
    ]
    return {"## In a browser\n\nServe this folder, and open `index.html`.": commands}
