"""From a finding to its cause: shrinking, optimiser passes and reproducers."""
