"""Reads and generates a model's inputs."""
