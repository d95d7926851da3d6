"""The 8×8 digits that are bundled with scikit-learn."""

from pathlib import Path

import numpy as np

from cnf_jax.data.dataset import Dataset, create_labeled_examples, create_numbered_names, select_examples
from cnf_jax.errors import UserError


def load_digits(directory: Path | None) -> Dataset:
    """Returns gray levels from 0 to 16, in a fixed stratified split: 70% train, 10% validation and 20% test."""
    if directory is not None:
        raise UserError(
            "The data set 'digits' is bundled with scikit-learn. Unset data.dir, or choose another data.name."
        )
    from sklearn import datasets

    digits = datasets.load_digits()
    examples = create_labeled_examples(digits.images.astype(np.uint8)[..., None], digits.target)
    # RandomState's stream is frozen, so the split is the same in every NumPy version.
    shuffled_rows = np.random.RandomState(0).permutation(len(digits.target))
    rows_by_class = shuffled_rows[np.argsort(digits.target[shuffled_rows], kind="stable")]
    fold_indices = np.argsort(rows_by_class) % 10
    return Dataset(
        train=select_examples(examples, fold_indices < 7),
        validation=select_examples(examples, fold_indices == 7),
        test=select_examples(examples, fold_indices > 7),
        class_names=create_numbered_names(10),
    )
