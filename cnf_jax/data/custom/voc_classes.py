"""Recognizes the 21 classes of Pascal VOC, whose directory names and palette many other data sets imitate."""

from collections.abc import Sequence

import numpy as np

from cnf_jax.data.file import MIB, read_bytes, wrap_decode_errors
from cnf_jax.data.formats.registry import decode_mask
from cnf_jax.errors import UserError

VOC_CLASS_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
MAX_ANNOTATION_BYTES = 16 * MIB
_SAMPLE_COUNT = 8


def has_voc_classes(path_pairs: Sequence[tuple[str, str]]) -> bool:
    """Returns whether most sampled masks have VOC's indices for the objects that their XML annotations name."""
    sample = path_pairs[:: 1 + len(path_pairs) // _SAMPLE_COUNT]
    try:
        samples = [(_read_foreground_values(mask), _read_object_names(annotation)) for mask, annotation in sample]
    except UserError:  # the header scan reports a mask, and the annotations are otherwise unused
        return False
    if not all(names <= set(VOC_CLASS_NAMES) for _, names in samples):
        return False
    outcomes = [values <= set(map(VOC_CLASS_NAMES.index, names)) for values, names in samples if values]
    return 4 * sum(outcomes) >= 3 * len(outcomes) > 0


def _read_foreground_values(path: str) -> set[int]:
    return set(np.unique(decode_mask(path, 2).pixels).tolist()) - {0, 255}


def _read_object_names(path: str) -> set[str]:
    from defusedxml import ElementTree

    with wrap_decode_errors(path, "an XML file"):
        annotation = ElementTree.fromstring(read_bytes(path, MAX_ANNOTATION_BYTES))
    return {(element.text or "").strip() for element in annotation.iterfind("object/name")}
