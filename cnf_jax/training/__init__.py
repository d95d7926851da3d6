"""Training: the config, the preparation of a run, the training loop and checkpoints. The entry point is `run.train`."""
