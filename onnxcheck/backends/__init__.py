"""Runtimes, each in a worker process."""
