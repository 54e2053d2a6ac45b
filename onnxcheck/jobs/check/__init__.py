"""Runs the job `check`, and its two halves `rewrite` and `run`. `runner` lists the stages in their order."""
