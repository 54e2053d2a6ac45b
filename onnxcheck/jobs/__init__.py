"""Holds the three jobs, `check`, `compare` and `conformance`, and what they share.

A job chains the stages and writes the report. It judges nothing itself, and imports no other job.
"""
