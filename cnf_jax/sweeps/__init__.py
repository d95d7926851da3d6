"""Sweeps: many runs of one config, each in its own process and workdir, and the tables that compare them."""
