"""Decides what is right and what is wrong. No other package does.

docs/architecture.md says which file answers which question. Every status comes in a `Judgement`, and the numbers
that decide are in `onnxcheck.thresholds`.
"""
