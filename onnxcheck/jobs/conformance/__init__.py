"""`conformance`: runs the cases on one backend, and groups what fails."""
