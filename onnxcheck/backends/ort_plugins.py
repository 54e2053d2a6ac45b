"""Finds the plugin providers that are installed, and their devices."""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from types import ModuleType
from typing import Any

import onnxruntime as ort

from onnxcheck.backends.providers import plain

_PREFIX = "onnxruntime_ep_"
_NAMED_OTHERWISE = {"onnxruntime_qnn": "qnn"}
_registered: set[str] = set()


@cache
def installed() -> dict[str, str]:
    """Returns each plugin's module by its name in a spec. A package's own name may say more, such as "-cu13"."""
    modules = (module.name for module in pkgutil.iter_modules())
    return {
        _NAMED_OTHERWISE.get(name) or name.removeprefix(_PREFIX).replace("_", "-"): name
        for name in modules
        if name.startswith(_PREFIX) or name in _NAMED_OTHERWISE
    }


def find(name: str) -> ModuleType | None:
    """Returns the plugin that has this name, or whose provider has."""
    plugins = installed()
    for short, module in plugins.items():
        if plain(short) == plain(name):
            return importlib.import_module(module)
    for module in plugins.values():
        try:
            plugin = importlib.import_module(module)
            if plain(plugin.get_ep_name()) == plain(name):
                return plugin
        except Exception:  # another plugin's trouble is not this one's
            continue
    return None


def device_of(plugin: ModuleType, choice: str) -> Any:
    """Returns the plugin's device that `choice` names by kind or number, or without one its first."""
    provider = plugin.get_ep_name()
    if provider not in _registered and not _devices(provider):
        # Under exactly this name, since some providers name their devices after it.
        ort.register_execution_provider_library(provider, plugin.get_library_path())
        _registered.add(provider)
    if not (devices := _devices(provider)):
        raise RuntimeError(f"the plugin {plugin.__name__} finds no device on this machine")
    for number, device in enumerate(devices):
        if choice.upper() in ("", str(number), kind_of(device)):
            return device
    offered = ", ".join(f"{number} ({described(device)})" for number, device in enumerate(devices))
    raise ValueError(f"it has no device {choice!r}, only {offered}")


def is_registered(provider: str) -> bool:
    return provider in _registered


def kind_of(device: Any) -> str:
    """Returns CPU, GPU or NPU."""
    return device.device.type.name


def described(device: Any) -> str:
    return f"{device.device.vendor} {kind_of(device)}".strip()


def _devices(provider: str) -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]
