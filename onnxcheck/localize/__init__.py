"""Turns a failing region into a finding: the fewest nodes that show the fault, its cause, and a reproducer.

`explain` is the way in. It copies a `Suspect` into a `Submodel`, and has `shrink_nodes`, `cause` and
`shrink_tensors` try changes to it, each of which the `Predicate` confirms or rejects.
"""
