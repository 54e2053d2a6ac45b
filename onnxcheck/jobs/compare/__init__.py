"""Runs the job `compare`, which validates a converted model. `runner` lists the stages in their order."""
