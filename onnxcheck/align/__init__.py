"""Finds out which tensors of a converted model stand for which of its original's.

`recording` runs each model and keeps every tensor. `walk` then pairs the converted model's tensors one by one,
with `twins` choosing each pair, and `refine` repeats that until the pairs stand. The result is an `Alignment`:
the pairs, and the sites that lie between them. Nothing here says whether a site is right.
"""
