"""Reads the boxes of annotated images, in the upright pixels of their files."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnf_jax.data.boxes import (
    BOXES,
    CLASS_FIELD,
    FIELD_COUNT,
    compute_areas,
    reject_volume_sources,
    stack_boxes,
    transform_boxes,
)
from cnf_jax.data.custom.annotations.records import AnnotatedObject, resolve_coordinate_size, scale_objects
from cnf_jax.data.custom.header_scan import STORED, ScannedExample
from cnf_jax.data.custom.manifest import Entry
from cnf_jax.data.custom.names import format_name_list, get_class_key
from cnf_jax.data.custom.splitting import Splits, compute_splits
from cnf_jax.data.custom.target_readers.base import TargetReader
from cnf_jax.data.dataset import Examples
from cnf_jax.data.formats.base import TRANSPOSED_ORIENTATIONS, Header, apply_orientation
from cnf_jax.errors import UserError

MAX_BOX_CLASSES = 2000


class DetectionReader(TargetReader):
    """The classes are those that have an object, in their declared order, without `data.ignore_label`."""

    names_field = "class_names"
    keeps_input_size = True

    def resolve_names(self) -> None:
        reject_volume_sources(entry.input for entry in self.manifest.entries)
        items = [item for entry in self.manifest.entries for item in _list_objects(entry)]
        self._id_by_name = {item.class_name: item.category_id for item in items}
        ignore_label = self.config.ignore_label
        ignored_key = None if ignore_label is None else get_class_key(str(ignore_label))
        names = [name for name in self.manifest.class_names if name in self._id_by_name]
        if self.is_training and ignored_key and ignored_key not in map(get_class_key, names):
            raise UserError(
                f"No box has data.ignore_label={ignore_label}. Choose one of {format_name_list(names, 20)}."
            )
        names = [name for name in names if get_class_key(name) != ignored_key]
        self.output_names = self.output_names or tuple(names)
        if not 0 < len(self.output_names) <= MAX_BOX_CLASSES:
            raise UserError(f"The boxes have {len(names):,} classes; expected 1 to {MAX_BOX_CLASSES:,}.")
        index_by_key = {get_class_key(name): index for index, name in enumerate(self.output_names)}
        if unknown_names := [name for name in names if get_class_key(name) not in index_by_key]:
            raise UserError(
                f"The model has no class {format_name_list(unknown_names)}. Its classes are "
                f"{format_name_list(self.output_names, 20)}. Rename those boxes, or set data.ignore_label."
            )
        self._index_by_name = {name: index_by_key[get_class_key(name)] for name in names}
        self._boxes_by_name: dict[str, np.ndarray] = {}

    def inspect_examples(self, examples: list[ScannedExample]) -> list[ScannedExample]:
        valid_examples = []
        for example in examples:
            try:
                self._read_boxes(example)
                valid_examples.append(example)
            except UserError as error:
                self.manifest.errors.append(str(error))
        return valid_examples

    @property
    def dataset_fields(self) -> dict[str, Any]:
        ids = tuple(self._id_by_name[name] for name in self.output_names)
        return super().dataset_fields | {"category_ids": () if None in ids else ids}

    def split_examples(self, examples: list[ScannedExample]) -> Splits:
        """Stratifies `examples` by the class of each image that occurs in the fewest images."""
        is_present = np.zeros((len(examples), len(self.output_names)), bool)
        for row, example in zip(is_present, examples, strict=True):
            row[self._read_boxes(example)[:, CLASS_FIELD].astype(int)] = True
        strata = np.where(is_present.any(1), np.where(is_present, is_present.sum(0), np.inf).argmin(1), -1)
        return compute_splits(examples, strata.tolist(), self.config, self.manifest.notes, merge_strata=True)

    def build_columns(self, examples: Sequence[ScannedExample]) -> Examples:
        return {BOXES: stack_boxes([self._read_boxes(example) for example in examples])}

    def _read_boxes(self, example: ScannedExample) -> np.ndarray:
        """Returns the result of `_convert_boxes`, which validation, splitting and the column share."""
        if (name := example.entry.name) not in self._boxes_by_name:
            self._boxes_by_name[name] = self._convert_boxes(example.entry, example.header)
        return self._boxes_by_name[name]

    def _convert_boxes(self, entry: Entry, header: Header) -> np.ndarray:
        """Returns the boxes of `entry`, clipped to the image, without those that then have no area."""
        image = entry.annotation
        assert image is not None
        orientation = self.config.mask_orientation or image.default_orientation
        size = resolve_coordinate_size(image, header, orientation)
        rows = [
            (*item.box, self._index_by_name[item.class_name], item.is_crowd)
            for item in scale_objects(image, size)
            if item.kind != "point" and item.class_name in self._index_by_name
        ]
        boxes = np.array(rows, np.float64).reshape(-1, FIELD_COUNT)
        boxes[:, :4] = boxes[:, :4].clip(0, np.tile(size[::-1], 2))
        boxes = boxes[compute_areas(boxes) > 0]
        is_decided_by_size = (
            header.orientation in TRANSPOSED_ORIENTATIONS and image.declared_size and size[0] != size[1]
        )
        if header.orientation != 1 and not (is_decided_by_size or orientation):
            raise UserError(
                f"{entry.name} has an EXIF orientation. Set data.mask_orientation=upright if the boxes were drawn on "
                "the images as a viewer shows them, or data.mask_orientation=stored if the tool ignored it."
            )
        is_stored = size != header.size if is_decided_by_size else orientation == STORED
        return _orient_boxes(boxes, size, header.orientation) if is_stored else boxes


def _list_objects(entry: Entry) -> list[AnnotatedObject]:
    return [item for item in entry.annotation.objects if item.kind != "point"] if entry.annotation else []


def _orient_boxes(boxes: np.ndarray, stored_size: tuple[int, int], orientation: int) -> np.ndarray:
    """Moves `boxes` as `apply_orientation` moves the pixels of an image of `stored_size`."""
    stored_points = apply_orientation(np.moveaxis(np.indices((2, 2))[::-1], 0, -1), orientation)
    origin = stored_points[0, 0]
    matrix = np.stack([stored_points[0, 1] - origin, stored_points[1, 0] - origin])
    return transform_boxes(boxes, matrix, -matrix @ (origin * stored_size[::-1]))
