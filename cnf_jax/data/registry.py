"""The data sets by name, and the records of the built-in ones. Loaders import heavy libraries only when called."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from cnf_jax.data.builtin.adrenal3d import load_adrenal3d
from cnf_jax.data.builtin.cifar import Cifar10, Cifar100
from cnf_jax.data.builtin.digits import load_digits
from cnf_jax.data.builtin.mnist import Mnist
from cnf_jax.data.builtin.part_labels import PartLabels
from cnf_jax.data.builtin.source import DatasetSource, get_tfds_data_directory
from cnf_jax.data.builtin.spoken_digits import load_spoken_digits
from cnf_jax.data.builtin.tiny_imagenet import TinyImagenet
from cnf_jax.data.cache import load_cached
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.dataset import Dataset
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.errors import UserError, require_choice
from cnf_jax.runtime.filesystem import as_path
from cnf_jax.runtime.registry import Registry

if TYPE_CHECKING:
    from cnf_jax.data.custom.loading import ConfigAdapter

Loader = Callable[[Path | None], Dataset]

CUSTOM, TFDS = "custom", "tfds:"
_COMMON_OPTIONS = ("ignore_label", "max_size", "memory_mib")  # the options that every data set accepts


@dataclasses.dataclass(frozen=True)
class BuiltinDataset:
    """The loader and the published metadata of a built-in data set."""

    reader: type[DatasetSource] | Loader  # a `DatasetSource` if the data set can be downloaded
    example_shape: tuple[int, ...]
    class_counts: dict[str, int]  # by target
    input_spec_fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those not implied by the shape
    is_cached: bool = False  # whether reading the TFDS cache is faster than parsing the files

    def __call__(self, directory: Path | None) -> Dataset:
        source = self.reader(directory)
        if not isinstance(source, DatasetSource):
            return source
        return load_cached(source) if self.is_cached else source.read_dataset()


_RGB_MASKS = MaskEncoding(colors=((255, 0, 0), (0, 255, 0), (0, 0, 255)))
BUILTIN_DATASETS = {
    "digits": BuiltinDataset(load_digits, (8, 8, 1), {"label": 10}, {"white": 16}),
    "mnist": BuiltinDataset(Mnist, (28, 28, 1), {"label": 10}),
    "cifar10": BuiltinDataset(Cifar10, (32, 32, 3), {"label": 10}),
    "cifar100": BuiltinDataset(Cifar100, (32, 32, 3), {"label": 100}),
    "tiny_imagenet": BuiltinDataset(TinyImagenet, (64, 64, 3), {"label": 200}, is_cached=True),
    "part_labels": BuiltinDataset(PartLabels, (250, 250, 3), {"mask": 3}, {"masks": _RGB_MASKS}, is_cached=True),
    "spoken_digits": BuiltinDataset(load_spoken_digits, (8192, 1), {"label": 10}, {"sample_rate": 8000}),
    "adrenal3d": BuiltinDataset(load_adrenal3d, (64, 64, 64, 1), {"label": 2}),
}


@dataclasses.dataclass(frozen=True)
class _CustomLoader:
    """The loader of `custom`, or of a TFDS data set. Only these take a `CustomDataConfig`."""

    tfds_name: str | None = None

    def __call__(
        self,
        directory: Path | None,
        config: CustomDataConfig | None = None,
        adapt_config: "ConfigAdapter | None" = None,
    ) -> Dataset:
        from cnf_jax.data.custom.loading import load_custom_dataset, load_tfds_dataset

        config = config or CustomDataConfig()
        if self.tfds_name is not None:
            return load_tfds_dataset(self.tfds_name, directory, config, adapt_config)
        if directory is None:
            raise UserError("Set data.dir to your directory, archive, CSV or .npz file.")
        return load_custom_dataset(directory, config, adapt_config)


class _DatasetRegistry(Registry[Loader]):
    def __getitem__(self, name: str) -> Loader:
        return _CustomLoader(name.removeprefix(TFDS)) if str(name).startswith(TFDS) else super().__getitem__(name)


DATASETS = _DatasetRegistry("data set")
"""The loaders by name. A loader takes `data.dir`, or None if that key is not set."""

DATASETS.register(CUSTOM, _CustomLoader())
for _name, _record in BUILTIN_DATASETS.items():
    DATASETS.register(_name, _record)

ARRAYS = "(arrays)"
"""The `data.name` that a run records if its data was passed as arrays."""

DATASET_METADATA = {name: (record.example_shape, record.class_counts) for name, record in BUILTIN_DATASETS.items()}
"""The example shape and the class counts by data set, with which a model is summarized without a download."""


def load_dataset(name: str, directory: str | os.PathLike[str] | None = None, **options: Any) -> Dataset:
    """Loads a data set by name.

    Args:
        name: A built-in or registered data set, `custom` for your own files, or `tfds:NAME` for a TFDS data set.
        directory: The directory, archive or file with the data. If None, a built-in data set is downloaded.
        **options: The `data.*` config keys of `custom` and `tfds:NAME`, such as `size` or `test_share`.

    Returns:
        The splits and the class names.

    Raises:
        UserError: If the name or an option is unknown, or a file is missing or invalid.

    Examples:
        >>> import cnf_jax
        >>> digits = cnf_jax.load_dataset("digits")
        >>> digits.train["input"].shape, len(digits.class_names)
        ((1260, 8, 8, 1), 10)
    """
    return open_dataset(name, directory, options)


def open_dataset(
    name: str,
    directory: str | os.PathLike[str] | None,
    options: Mapping[str, Any],
    adapt_config: "ConfigAdapter | None" = None,
) -> Dataset:
    """Implements `load_dataset`. For custom data, `adapt_config` may change the options once the files are listed."""
    if name == ARRAYS:
        raise UserError("That run was given its data as arrays. Pass them again in Python, or set data.name.")
    defaults = dataclasses.asdict(CustomDataConfig())
    for key in options:
        require_choice("option", key, defaults)
    loader, config, path = DATASETS[name], CustomDataConfig(**options), as_path(directory) if directory else None
    if isinstance(loader, _CustomLoader):
        return loader(path, config, adapt_config)
    if unused_keys := [key for key, value in options.items() if value != defaults[key] and key not in _COMMON_OPTIONS]:
        raise UserError(f"data.{unused_keys[0]} is for data.name=custom or tfds:NAME, not for {name!r}. Remove it.")
    return loader(path)


def needs_download(name: str, directory: str | None) -> bool:
    """Returns whether loading the data set would download files. It is False for a loader that the user registered."""
    if name.startswith(TFDS):
        root = as_path(directory) if directory else get_tfds_data_directory()
        builder_name, _, version = name.removeprefix(TFDS).partition(":")
        return not any((root / builder_name).glob(f"**/{version or '*'}/dataset_info.json"))
    reader = BUILTIN_DATASETS[name].reader if name in BUILTIN_DATASETS else None
    if directory or not (isinstance(reader, type) and issubclass(reader, DatasetSource)):
        return False
    return not all((reader.get_download_directory() / download.name).exists() for download in reader.downloads)


def create_default_input_spec(
    raw_shape: tuple[int, ...], raw_dtype: DTypeLike, *, segmentation: bool = False, data_name: str | None = None
) -> InputSpec:
    """Returns the input specification for a data set that has none. A built-in `data_name` adds its own fields."""
    *size, channels = raw_shape
    dtype = np.dtype(raw_dtype).name
    kind = "image" if len(size) > 1 else "audio" if dtype == "int16" else "array"
    fields = BUILTIN_DATASETS[data_name].input_spec_fields if data_name in BUILTIN_DATASETS else {}
    return InputSpec(kind, len(size), channels, dtype, None if segmentation else tuple(size), **fields)
