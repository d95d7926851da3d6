"""The second pass over the data: decodes the examples into arrays, or wraps their files in lazy columns."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from cnf_jax.data.columns import LazyColumn, get_index_dtype
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.header_scan import ScannedExample, compute_digest
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.parallel import map_in_parallel
from cnf_jax.data.file import GIB, MIB
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.errors import UserError

MAX_EAGER_FILES, MAX_EAGER_BYTES, MAX_EAGER_PIXELS = 20_000, GIB // 2, 2**28


@dataclass(frozen=True)
class _CachingReader:
    """Decodes each source on first access, and keeps the result in memory."""

    input_spec: InputSpec
    cache: dict[ExampleSource, np.ndarray] = field(default_factory=dict)

    def __call__(self, source: ExampleSource) -> np.ndarray:
        if source not in self.cache:
            self.cache[source] = self.input_spec.read(source)
            self.cache[source].flags.writeable = False
        return self.cache[source]


class ExampleDecoder:
    """Converts examples to columns with `input_spec`. `decode_examples` must be called before `take_columns`."""

    def __init__(self, input_spec: InputSpec, class_count: int) -> None:
        self._input_spec, self._class_count = input_spec, class_count

    def decode_examples(
        self, manifest: Manifest, examples: list[ScannedExample], config: CustomDataConfig
    ) -> list[ScannedExample]:
        """Returns the valid `examples`. Raises the errors of all steps, since no later one can find an invalid file."""
        input_spec = self._input_spec
        examples = select_convertible_examples(manifest, examples, input_spec)
        sizes, has_masks = list(map(self._get_size, examples)), any(example.mask for example in examples)
        bytes_per_pixel = input_spec.channels * np.dtype(input_spec.dtype).itemsize + has_masks
        fits_in_memory = sum(map(math.prod, sizes)) * bytes_per_pixel <= config.memory_mib * MIB
        is_deferred = not manifest.is_array_backed and _should_defer_decoding(examples)
        self._is_lazy = is_deferred or not fits_in_memory or len(set(sizes)) > 1
        self._read_input = _CachingReader(input_spec) if is_deferred and fits_in_memory else input_spec.read
        results: Any = ((example.file_digest, {}) for example in examples)
        if not is_deferred:
            decode_entry = functools.partial(_decode_entry, input_spec=input_spec, keep_arrays=not self._is_lazy)
            entries = [
                example.entry._replace(mask=None) if example.mask_runs else example.entry for example in examples
            ]
            results = map_in_parallel(decode_entry, entries, "Reading", use_workers=not manifest.is_array_backed)
        valid_examples = []
        for example, result in zip(examples, results, strict=True):
            if isinstance(result, UserError):
                manifest.errors.append(str(result))
                continue
            example.digest, example.arrays = result
            try:
                example.class_counts = self._count_classes(example)
                valid_examples.append(example)
            except LookupError as error:
                manifest.errors.append(f"Cannot use {example.entry.mask}: {error.args[0]}")
        manifest.raise_collected_errors(config.skip_bad_files, has_examples=bool(valid_examples))
        return valid_examples

    def take_columns(self, examples: Sequence[ScannedExample]) -> dict[str, Any]:
        """Returns the `input`, `name` and any `mask` column of `examples`. Each example can be taken only once."""
        columns: dict[str, Any] = (self._create_lazy_columns if self._is_lazy else self._stack_columns)(examples)
        return columns | {"name": np.array([example.entry.name for example in examples], object)}

    def _get_size(self, example: ScannedExample) -> tuple[int, ...]:
        return self._input_spec.size or example.header.size

    def _count_classes(self, example: ScannedExample) -> np.ndarray | None:
        """Returns the pixel count of each class from the header scan. It is an estimate if the mask is resized."""
        if (mask := example.mask) is None:
            return None
        classes = (self._input_spec.masks or MaskEncoding()).map_keys_to_classes(mask.keys, mask.colors)
        if classes.max() >= self._class_count:
            raise LookupError(f"it has the value {classes.max()}, and the model has {self._class_count} classes.")
        scale = math.prod(self._get_size(example)) / math.prod(example.header.size)
        counts = np.bincount(classes[classes >= 0], np.array(mask.counts)[classes >= 0], self._class_count)
        return np.ceil(counts * scale).astype(np.int64)

    def _stack_columns(self, examples: Sequence[ScannedExample]) -> dict[str, np.ndarray]:
        """Releases each example's arrays after copying them, so that the data is never in memory twice."""
        columns = {"input": _stack_arrays((example.arrays.pop("input") for example in examples), len(examples))}
        if examples[0].mask:
            columns["mask"] = _stack_arrays(map(self._take_mask, examples), len(examples))
        return columns

    def _take_mask(self, example: ScannedExample) -> np.ndarray:
        if not example.mask_runs:
            return example.arrays.pop("mask")
        classes = (self._input_spec.masks or MaskEncoding()).expand_class_indices(example.mask_runs)
        return resize_nearest(classes, self._get_size(example))

    def _create_lazy_columns(self, examples: Sequence[ScannedExample]) -> dict[str, LazyColumn]:
        input_spec, sizes = self._input_spec, list(map(self._get_size, examples))
        salt = np.uint64(compute_digest(input_spec.format_checksum_text().encode()))
        sources = np.fromiter((example.entry.input for example in examples), object)
        shapes = np.array([(*size, input_spec.channels) for size in sizes])
        digests = np.array([example.digest for example in examples], np.uint64) ^ salt
        columns = {"input": LazyColumn(self._read_input, sources, shapes, np.dtype(input_spec.dtype), digests)}
        if examples[0].mask:
            sources = np.fromiter((example.entry.mask for example in examples), object)
            digests = np.array([example.mask.digest for example in examples if example.mask], np.uint64) ^ salt
            counts = np.array([example.class_counts for example in examples])
            dtype = np.dtype(get_index_dtype(self._class_count))
            columns["mask"] = LazyColumn(input_spec.read_mask, sources, np.array(sizes), dtype, digests, counts)
        return columns


def _should_defer_decoding(examples: Sequence[ScannedExample]) -> bool:
    """Returns whether decoding all `examples` would delay training by minutes. A few are decoded, however large."""
    pixel_count = sum(math.prod(example.header.size) for example in examples)
    byte_count = sum(example.byte_count for example in examples)
    return len(examples) > MAX_EAGER_FILES and (pixel_count > MAX_EAGER_PIXELS or byte_count > MAX_EAGER_BYTES)


def select_convertible_examples(
    manifest: Manifest, examples: list[ScannedExample], input_spec: InputSpec
) -> list[ScannedExample]:
    """Returns the `examples` that `input_spec` can convert. It tests one pixel per rank, channel count and dtype."""

    @functools.cache
    def find_error(rank: int, channels: int, dtype: str) -> str | None:
        if rank != input_spec.rank:
            return f"it is {rank}-D, and the inputs are {input_spec.rank}-D. Remove it, or set data.rank."
        try:
            input_spec.convert_array(np.zeros((*(1,) * rank, channels), dtype))
        except UserError as error:
            return str(error)
        return None

    convertible_examples = []
    for example in examples:
        header = example.header  # a series in an array may have fewer samples than channels
        is_transposed = header.axis_source == "shape" and header.size == (input_spec.channels,) != (header.channels,)
        channels = input_spec.channels if is_transposed and header.channels > 1 else header.channels
        if error := find_error(len(header.size), channels, header.dtype):
            manifest.errors.append(f"Cannot use {example.entry.input}: {error}")
        else:
            convertible_examples.append(example)
    return convertible_examples


def _decode_entry(entry: Entry, input_spec: InputSpec, keep_arrays: bool) -> tuple[int, dict[str, np.ndarray]]:
    arrays = {"input": input_spec.read(entry.input)}
    if keep_arrays and entry.mask is not None:
        arrays["mask"] = input_spec.read_mask(entry.mask)
    return compute_digest(arrays["input"]), arrays if keep_arrays else {}


def _stack_arrays(arrays: Iterator[np.ndarray], count: int) -> np.ndarray:
    """Stacks `count` arrays. Unlike `np.stack`, it references only one of them at a time."""
    first = next(arrays)
    column = np.empty((count, *first.shape), first.dtype)
    for index, array in enumerate(chain([first], arrays)):
        column[index] = array
    return column
