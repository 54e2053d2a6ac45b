"""Loads, carves and saves models."""
