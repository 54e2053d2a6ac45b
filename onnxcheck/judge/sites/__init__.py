"""Judges the sites of `compare`. `site` is the way in, and says which of the other files decides what."""
