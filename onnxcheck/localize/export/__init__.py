"""Says which submodule of a PyTorch module a wrong site of its export belongs to, and why it is wrong.

`blame` is the way in. It asks `history`, `weights` and `trials` in turn, each of which may have an answer.
"""
