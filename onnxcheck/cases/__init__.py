"""Conformance cases: small models with their inputs, each rebuilt from its id."""
