"""Readers of the built-in data sets, and their downloads."""
