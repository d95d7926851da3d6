"""The second pass over volumes. Each is resampled once, and kept in memory or in a temporary file."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cnf_jax.data.columns import LazyColumn, get_index_dtype
from cnf_jax.data.conversion import resize_nearest
from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.decoding import ExampleDecoder, select_convertible_examples
from cnf_jax.data.custom.header_scan import ScannedExample, compute_digest
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.parallel import show_progress
from cnf_jax.data.custom.volume_scan import decode_volume
from cnf_jax.data.file import MIB
from cnf_jax.data.formats.registry import ExampleSource
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.errors import UserError


@dataclass(frozen=True)
class _NativeMaskReader:
    """The `NativeMask` of one file."""

    input_spec: InputSpec
    source: ExampleSource
    spacing: tuple[float, ...]

    def __call__(self) -> tuple[np.ndarray, tuple[float, ...]]:
        return replace(self.input_spec, size=None, volume=None).read_mask(self.source), self.spacing


class VolumeDecoder(ExampleDecoder):
    """Defers the conversion to `take_columns`, because the spacing and the windows depend on the training split.

    The digests of the first pass are kept, so the splits do not depend on the conversion.
    """

    def __init__(self, input_spec: InputSpec, class_count: int, memory_mib: int) -> None:
        super().__init__(input_spec, class_count)
        self._free_bytes = memory_mib * MIB

    def decode_examples(
        self, manifest: Manifest, examples: list[ScannedExample], config: CustomDataConfig
    ) -> list[ScannedExample]:
        valid_examples = []
        for example in select_convertible_examples(manifest, examples, self._input_spec):
            try:
                self._get_size(example)
                example.class_counts = self._count_classes(example)
                valid_examples.append(example)
            except UserError as error:
                manifest.errors.append(str(error))
            except LookupError as error:
                manifest.errors.append(f"Cannot use {example.entry.mask}: {error.args[0]}")
        manifest.raise_collected_errors(config.skip_bad_files, has_examples=bool(valid_examples))
        return valid_examples

    def take_columns(self, examples: Sequence[ScannedExample]) -> dict[str, Any]:
        """Also returns the column `native_mask` if `examples` have masks."""
        input_spec, sizes = self._input_spec, list(map(self._get_size, examples))
        has_masks, mask_dtype = examples[0].mask is not None, get_index_dtype(self._class_count)
        byte_count = sum(map(math.prod, sizes)) * (4 * input_spec.channels + has_masks * mask_dtype.itemsize)
        converted_arrays = self._convert_examples(examples, mask_dtype)
        arrays = list(converted_arrays) if byte_count <= self._free_bytes else _spill_to_file(converted_arrays)
        self._free_bytes = max(self._free_bytes - byte_count, 0)
        salt = np.uint64(compute_digest(input_spec.format_checksum_text().encode()))
        digests = np.array([example.digest for example in examples], np.uint64)
        columns: dict[str, Any] = {"input": _create_column(arrays[:: 1 + has_masks], digests ^ salt)}
        if has_masks:
            masks = arrays[1::2]
            digests = np.array([example.mask.digest for example in examples if example.mask], np.uint64)
            counts = np.array(list(map(self._count_classes, examples)))
            columns["mask"] = replace(_create_column(masks, digests ^ salt), class_counts=counts)
            columns["native_mask"] = np.fromiter(map(self._create_native_mask, examples), object)
        return columns | {"name": np.array([example.entry.name for example in examples], object)}

    def _get_size(self, example: ScannedExample) -> tuple[int, ...]:
        input_spec, grid = self._input_spec, example.header.grid
        if input_spec.size or not (input_spec.volume and grid):
            return super()._get_size(example)
        try:
            return input_spec.volume.compute_size(grid)
        except UserError as error:
            raise UserError(f"Cannot use {example.entry.input}: {error}") from error

    def _convert_examples(self, examples: Sequence[ScannedExample], mask_dtype: np.dtype) -> Iterator[np.ndarray]:
        """Yields the input and then any mask of each example."""
        input_spec = self._input_spec
        for example in show_progress(examples, "Resampling"):
            decoded, mask = example.decoded_volume or decode_volume(example.entry, input_spec.rank)[1]
            example.decoded_volume = None
            yield input_spec.resize(input_spec.convert_file(decoded))
            if mask:
                classes = (input_spec.masks or MaskEncoding()).compute_class_indices(mask)
                yield resize_nearest(classes, self._get_size(example)).astype(mask_dtype, order="C")

    def _create_native_mask(self, example: ScannedExample) -> _NativeMaskReader:
        input_spec, grid = self._input_spec, example.header.grid
        assert input_spec.volume is not None and example.entry.mask is not None
        spacing = grid.get_spacing(input_spec.rank) if grid else input_spec.volume.spacing
        return _NativeMaskReader(input_spec, example.entry.mask, spacing)


def _create_column(arrays: list[np.ndarray], digests: np.ndarray) -> LazyColumn:
    for array in arrays:
        array.flags.writeable = False
    shapes = np.array([array.shape for array in arrays])
    return LazyColumn(arrays.__getitem__, np.arange(len(arrays)), shapes, arrays[0].dtype, digests)


def _spill_to_file(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Returns memory maps of `arrays` in one unnamed file, so that a patch is read without decoding its volume."""
    layouts = []
    try:
        with tempfile.TemporaryFile() as file:
            for array in arrays:
                layouts.append((array.shape, array.dtype, file.tell()))
                file.write(np.ascontiguousarray(array).data)
                file.write(bytes(-array.nbytes % 8))  # aligns the next array
            file.flush()
            buffer = np.memmap(file, mode="r")
    except OSError as error:
        raise UserError(
            f"Cannot store the resampled volumes in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a directory with free space, or raise data.memory_mib."
        ) from error
    return [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in layouts]
