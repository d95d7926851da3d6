"""Constructs fabric weights that compute a known operation."""
