"""Runs the job `conformance`, which tests one backend on many small cases. `runner` holds one sweep of them."""
