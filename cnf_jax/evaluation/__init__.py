"""Scoring of a trained model."""
