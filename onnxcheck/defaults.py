"""Defaults that the command line shows, and so must be able to import without NumPy."""

CANDIDATE = "cpu"
REFERENCE = "cpu:opt=none"
TIMEOUT = 60.0  # seconds, for one region or case
SHRINK_BUDGET = 60.0  # seconds
SEARCH_BUDGET = 60.0  # seconds
