"""Loads, carves and saves models."""

from onnxcheck.graph.maps import allow_map_types

allow_map_types()
