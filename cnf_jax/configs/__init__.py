"""One `get_config` per experiment. It returns the tuned recipe, or with the argument "paper" that of the paper."""
