"""Figures and images of models, training runs and predictions."""
