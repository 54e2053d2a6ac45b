"""Evaluates a region in float64, with a bound for each element."""
