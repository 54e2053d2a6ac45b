"""Runs a model with state the way it is used: step by step, each step on what the one before has left.

`plan` is the way in. The reference runs the whole loop first, and each step's inputs become one sample of the job.
The candidate runs beside it on its own state, which gives the figures.
"""
