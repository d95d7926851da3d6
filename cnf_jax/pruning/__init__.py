"""Prunes the edges of a trained fabric to a budget, and finds its strongest paths."""
