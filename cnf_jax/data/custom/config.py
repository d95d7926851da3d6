"""The `data.*` keys that control how user data is read and split."""

from collections.abc import Collection
from dataclasses import dataclass

from cnf_jax.data.custom.names import normalize_name
from cnf_jax.errors import UserError, require_choice, require_count, require_fraction

MASK_ORIENTATIONS = ("stored", "upright")


@dataclass(frozen=True)
class CustomDataConfig:
    """The options of `data.name=custom` and `data.name=tfds:NAME`. A field that is None is inferred from the data."""

    task: str | None = None  # validated by `loading`, since the training config also accepts registered tasks
    size: int | tuple[int, ...] | None = None  # the length of the longest side, or of each side
    max_size: int | None = None  # the limit on the inferred longest side; not applied to segmentation
    rank: int | None = None
    channels: int | None = None
    sample_rate: int | None = None
    normalize_digits: bool | None = None  # invert, crop and center each image as in MNIST; inherited from `init_from`
    labels: str | None = None  # "folders", or the name of a table in the data directory
    label_column: str | tuple[str, ...] | None = None  # the target columns, .npz arrays or TFDS features
    file_column: str | None = None  # the input column, .npz array or TFDS feature
    ignore_label: int | str | tuple[int, ...] | None = None  # a label, a target value, a mask value or a mask color
    mask_threshold: int | None = None  # binarizes masks: 1 for instance ids, 128 for blurred masks of 0 and 255
    mask_orientation: str | None = None  # applies to masks without EXIF whose images have an EXIF rotation
    trust_masks: bool = False  # disables the checks for blur, instance ids and conflicting legends
    skip_bad_files: bool = False  # skips invalid files instead of raising an error
    validation_share: float = 0.15
    test_share: float = 0.15
    fold: int | None = None
    folds: int = 5
    groups: str | None = None  # a table column, or a regular expression for the file name
    split_seed: int = 0
    memory_mib: int = 3072  # larger data is streamed from its files; 0 always streams

    def __post_init__(self) -> None:
        if self.mask_orientation is not None:
            require_choice("data.mask_orientation", self.mask_orientation, MASK_ORIENTATIONS)
        if isinstance(self.size, list):
            object.__setattr__(self, "size", tuple(self.size))
        if isinstance(self.label_column, list | tuple):
            object.__setattr__(self, "label_column", tuple(map(str, self.label_column)) or None)
        for length in self.size if isinstance(self.size, tuple) else () if self.size is None else (self.size,):
            require_count("data.size", length, 1, 2**22)
        require_count("data.folds", self.folds, 2, 100)
        require_count("data.split_seed", self.split_seed, 0, 2**32 - 1)
        require_count("data.memory_mib", self.memory_mib, 0, 2**30)
        ranges = {
            "max_size": (1, 2**22),
            "rank": (1, 3),
            "channels": (1, 4096),
            "sample_rate": (1, 10**6),
            "mask_threshold": (1, 2**31),
            "fold": (0, self.folds - 1),
        }
        for key, (minimum, maximum) in ranges.items():
            if getattr(self, key) is not None:
                require_count(f"data.{key}", getattr(self, key), minimum, maximum)
        require_fraction("data.validation_share", self.validation_share)
        require_fraction("data.test_share", self.test_share)
        if not 0 < self.test_share < 1 - self.validation_share:
            raise UserError(
                f"data.test_share={self.test_share} must be above 0, and its sum with "
                f"data.validation_share={self.validation_share} must be below 1."
            )

    def parse_label_columns(self, available_names: Collection[str]) -> tuple[str, ...]:
        """Returns the names in `label_column`. A string is split at commas unless it is one of `available_names`."""
        if self.label_column is None:
            return ()
        if isinstance(self.label_column, tuple):
            names = self.label_column
        elif normalize_name(self.label_column) in map(normalize_name, available_names):
            return (self.label_column,)
        else:
            names = tuple(name.strip() for name in self.label_column.split(",") if name.strip()) or ("",)
        if len(set(map(normalize_name, names))) < len(names):
            raise UserError(f"data.label_column={','.join(names)} contains a duplicate. Name each column once.")
        if len(names) > 1 and self.task not in (None, "regression", "multilabel"):
            raise UserError(
                f"data.label_column={','.join(names)} names {len(names)} columns, but data.task={self.task} takes "
                "one. Name one column, or set data.task=regression or data.task=multilabel."
            )
        return names
