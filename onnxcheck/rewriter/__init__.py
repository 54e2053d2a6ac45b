"""Cuts a model into regions and joins their two copies with ParallelCheck."""
