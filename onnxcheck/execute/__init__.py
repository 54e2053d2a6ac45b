"""Runs an instrumented model."""
