"""Operations on a column of examples, which is an array or a `LazyColumn` that reads files."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int

IGNORE = -1
"""The class index of an example or a pixel that is excluded from the loss and the metrics."""


@dataclass(frozen=True, eq=False, repr=False)
class LazyColumn:
    """A column whose examples are read from validated files on demand. It is thread-safe.

    `column[i]` reads the array of one example; a mask has class indices or IGNORE. A slice, an array of indices or a
    boolean array selects rows as another `LazyColumn`, and reads no file.
    """

    read: Callable[[Any], np.ndarray]
    sources: np.ndarray  # [examples]: the argument of `read` for each example
    shapes: np.ndarray  # [examples, axes]: the shape of each example
    dtype: np.dtype
    digests: np.ndarray  # [examples] uint64: a hash of each example's content
    class_counts: np.ndarray | None = None  # [examples, classes]: for masks, the number of pixels of each class

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, int | np.integer):
            return self.read(self.sources[rows])
        counts = None if self.class_counts is None else self.class_counts[rows]
        return LazyColumn(self.read, self.sources[rows], self.shapes[rows], self.dtype, self.digests[rows], counts)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.read, self.sources)

    def __repr__(self) -> str:
        return f"LazyColumn({len(self):,} examples of {self.dtype})"

    @property
    def nbytes(self) -> int:
        """The total size of the decoded examples."""
        return int(self.shapes.prod(1).sum()) * self.dtype.itemsize

    @property
    def fingerprint(self) -> str:
        """A hash of the examples and their order, which is independent of their file paths."""
        return hashlib.sha256(self.digests.tobytes() + self.shapes.tobytes() + self.dtype.name.encode()).hexdigest()


Column = np.ndarray | LazyColumn


def get_ignore_value(dtype: np.dtype) -> float:
    """Returns the value that marks an ignored pixel in a target of `dtype`."""
    return np.nan if dtype.kind == "f" else IGNORE


def get_index_dtype(class_count: int) -> np.dtype:
    """Returns a signed dtype that holds `class_count` class indices and IGNORE."""
    return np.dtype(np.int8 if class_count < 128 else np.int32)


def count_classes(column: Column, class_count: int) -> np.ndarray:
    """Returns the number of labels or mask pixels of each class, excluding IGNORE. Uses stored counts if available."""
    if isinstance(column, LazyColumn) and column.class_counts is not None:
        return column.class_counts.sum(0)
    arrays = [column] if isinstance(column, np.ndarray) and column.ndim == 1 else column
    return sum((np.bincount(x[x >= 0], minlength=class_count) for x in arrays), np.zeros(class_count, np.int64))


def get_example_shapes(column: Column) -> Int[np.ndarray, "examples axes"]:
    if isinstance(column, LazyColumn):
        return column.shapes
    return np.broadcast_to(column.shape[1:], (len(column), column.ndim - 1))


def get_common_shape(column: Column) -> tuple[int, ...] | None:
    """Returns the shape of one example of `column`, or None if the shapes differ."""
    if not isinstance(column, LazyColumn):
        return column.shape[1:]
    return tuple(column.shapes[0].tolist()) if (column.shapes == column.shapes[0]).all() else None


def read_rows(column: Column, rows: slice) -> np.ndarray:
    """Returns `rows` of `column` as one array. Their examples must have the same shape."""
    return np.stack(list(column[rows])) if isinstance(column, LazyColumn) else column[rows]


def compute_checksum(columns: list[Column]) -> str:
    digest = hashlib.sha256()
    for each in columns:
        digest.update(each.fingerprint.encode() if isinstance(each, LazyColumn) else np.ascontiguousarray(each).data)
    return digest.hexdigest()


def concatenate_columns(first: Column, second: Column) -> Column:
    if not (isinstance(first, LazyColumn) and isinstance(second, LazyColumn)):
        return np.concatenate([first, second])  # type: ignore[list-item]
    fields: dict[str, Any] = {
        name: np.concatenate([getattr(first, name), getattr(second, name)])
        for name in ("shapes", "digests", "class_counts")
        if getattr(first, name) is not None
    }

    def read_example(row: int) -> np.ndarray:
        return first[row] if row < len(first) else second[row - len(first)]

    return dataclasses.replace(first, read=read_example, sources=np.arange(len(first) + len(second)), **fields)
