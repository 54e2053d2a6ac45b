"""Matches the tensors of a converted model with those of its original."""
