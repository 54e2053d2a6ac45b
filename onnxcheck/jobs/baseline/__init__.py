"""Baselines. `files` serves all three jobs, and the rest `check` and `compare`, which come in through `option`."""
