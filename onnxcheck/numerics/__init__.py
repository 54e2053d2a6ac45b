"""Element types, intervals and comparison rules."""
