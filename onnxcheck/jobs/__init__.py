"""The jobs: the only code that chains the stages."""
