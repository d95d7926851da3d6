"""Trains from a checkout: `python experiments/main.py --config=cnf_jax/configs/mnist_dense.py --workdir=runs/a`.

It takes the flags of `cnf-jax train`, which `--help` lists.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # runs without installing the package

from cnf_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
