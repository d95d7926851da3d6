"""The `cnf-jax` commands. Each imports the rest of the package only when it runs, so `--help` is instant."""
