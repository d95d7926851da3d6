"""The entry point `python -m cnf_jax.cli`, which is equivalent to `cnf-jax`."""

import sys

from cnf_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
