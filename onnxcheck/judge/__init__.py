"""The verdict on one region."""
