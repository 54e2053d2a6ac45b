"""Runs a PyTorch module, and records what it does. Only this package imports torch."""
