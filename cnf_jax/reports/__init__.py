"""Reports on stored models: scores with an error analysis, plots of a run, and comparisons of models."""
