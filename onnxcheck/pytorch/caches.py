"""Builds the cache that a decoder takes from the tensors that its export takes."""

import importlib
from collections.abc import Mapping
from typing import Any

import torch

Layers = list[tuple[torch.Tensor, ...]]


def as_cache(tensors: Mapping[str, torch.Tensor], *, for_transformers: bool) -> Any:
    """Returns a cache of Hugging Face's, or else a tuple for each layer. Keys and values come in turns."""
    own, cross = (_layers(tensors, kind) for kind in (".self.", ".cross."))
    if not for_transformers:
        return tuple(layer + (cross[at] if cross else ()) for at, layer in enumerate(own))
    caches = importlib.import_module("transformers.cache_utils")
    if not cross:
        return _dynamic(caches, own)
    return caches.EncoderDecoderCache(_dynamic(caches, own), _dynamic(caches, cross))


def _layers(tensors: Mapping[str, torch.Tensor], kind: str) -> Layers:
    names = sorted((name for name in tensors if kind in name), key=lambda name: int(name.rpartition(".")[2]))
    return [tuple(tensors[name] for name in names[at : at + 2]) for at in range(0, len(names), 2)]


def _dynamic(caches: Any, layers: Layers) -> Any:
    """`update` copies, and a trace must see the inputs themselves."""
    cache = caches.DynamicCache()
    for at, (keys, values) in enumerate(layers):
        cache.update(keys, values, at)
        cache.layers[at].keys, cache.layers[at].values = keys, values
    return cache
