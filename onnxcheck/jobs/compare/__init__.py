"""The `compare` job: validates a converted model against its original."""
