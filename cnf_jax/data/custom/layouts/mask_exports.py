"""The layouts that store several files per mask: Pascal VOC and its imitations, Cityscapes, and labelme's directories.

`image_mask_pairs` reads the exports with one mask per image: mmsegmentation, CamVid and Roboflow.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cnf_jax.data.custom.layouts.base import DataSource, Layout, Match
from cnf_jax.data.custom.layouts.mask_metadata import MaskPairs, add_pair, apply_mask_metadata
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.mask_legends import describe_conflict, get_legend_key, read_legend
from cnf_jax.data.custom.names import normalize_name, remove_suffix
from cnf_jax.data.custom.relative_path import RelativePath
from cnf_jax.data.custom.voc_classes import VOC_CLASS_NAMES, has_voc_classes
from cnf_jax.data.file import create_file_error
from cnf_jax.data.formats.registry import decode_mask
from cnf_jax.data.mask_encoding import compute_pixel_keys
from cnf_jax.errors import UserError

_VOC_PATH = re.compile(r"(|.*?/)(jpegimages|segmentation(?:class|object)\w*)/(.+)", re.IGNORECASE)
_VOC_MASK_DIRECTORIES = ("segmentationclasspng", "segmentationclass")  # older labelme2voc has .npy files in the second
_CITYSCAPES_STEM = re.compile(r"(.+)_(leftimg8bit|gtfine_labeltrainids|gtfine_labelids)")
_CITYSCAPES_TEST_CITIES = re.compile(r"(berlin|bielefeld|bonn|leverkusen|mainz|munich)_\d{6}_\d{6}_")

_KeyedFiles = Sequence[tuple[Hashable, RelativePath]]


class _Export(NamedTuple):
    """The images and the masks of an export. An image and its mask have equal keys."""

    tool_name: str
    images: _KeyedFiles
    masks: _KeyedFiles


def _find_voc_files(source: DataSource) -> _Export | None:
    files_by_directory = defaultdict(list)
    for file in source.media_files:
        if match := _VOC_PATH.fullmatch(file.name):
            files_by_directory[match[2].lower()].append(((match[1], normalize_name(remove_suffix(match[3]))), file))
    images = files_by_directory.pop("jpegimages", [])
    if column := source.config.label_column:
        directories = [name for name in sorted(files_by_directory) if normalize_name(str(column)) in name]
    else:
        directories = [name for name in _VOC_MASK_DIRECTORIES if name in files_by_directory]
    if directories and sum(map(len, files_by_directory.values())) == len(source.media_files):
        raise UserError(
            f"{source.file_index.root} has masks and no images. Copy the images to JPEGImages/ next to "
            "SegmentationClass/, or export from CVAT with the option 'Save images'."
        )
    return _Export("Pascal VOC", images, files_by_directory[directories[0]]) if directories else None


def _find_cityscapes_files(source: DataSource) -> _Export | None:
    files_by_suffix = defaultdict(list)
    for file in source.media_files:
        if match := _CITYSCAPES_STEM.fullmatch(file.stem):
            files_by_suffix[match[2]].append(((file.split, match[1]), file))
    masks = files_by_suffix["gtfine_labeltrainids"] or files_by_suffix["gtfine_labelids"]
    if source.config.label_column or not masks:
        return None
    # The masks of the benchmark's test set are placeholders.
    images, masks = (
        [(key, file) for key, file in files if not (file.split == "test" and _CITYSCAPES_TEST_CITIES.match(file.stem))]
        for files in (files_by_suffix["leftimg8bit"], masks)
    )
    return _Export("Cityscapes", images, masks)


def _find_labelme_files(source: DataSource) -> _Export | None:
    legend_count = len(source.file_index.find_by_suffix("/label_names.txt"))
    if not legend_count or legend_count < len(source.file_index.find_by_suffix(".json")) / 2:  # most are not exported
        return None
    images, masks = (
        [(file.directories, file) for file in source.media_files if file.name.lower().endswith(f"/{file_name}")]
        for file_name in ("img.png", "label.png")
    )
    return _Export("labelme", images, masks)


def _find_export(source: DataSource) -> _Export | None:
    """Returns the first export in which most masks have an image."""
    if source.config.labels is not None and source.config.task is None:
        return None
    for find_files in (_find_voc_files, _find_cityscapes_files, _find_labelme_files):
        if export := find_files(source):
            image_keys = {key for key, _ in export.images}
            if 2 * sum(key in image_keys for key, _ in export.masks) > len(export.masks):
                return export
    return None


def _match_source(source: DataSource) -> Match | None:
    export = _find_export(source)
    return Match(f"the files of {export.tool_name}", "data.task=segmentation") if export else None


def _build_manifest(source: DataSource) -> Manifest:
    export = _find_export(source)
    assert export is not None
    pairs = _pair_files(source, export)
    if export.tool_name == "labelme":
        _renumber_labelme_masks(source, pairs.manifest)
    manifest = apply_mask_metadata(source, pairs)
    if export.tool_name == "Pascal VOC" and not manifest.mask_legend:
        manifest.mask_legend = _find_voc_legend(source, export.masks)
    return manifest


def _pair_files(source: DataSource, export: _Export) -> MaskPairs:
    pairs = MaskPairs(Manifest([], "segmentation"), [])
    files_by_key: dict[Hashable, tuple[list[RelativePath], list[RelativePath]]] = defaultdict(lambda: ([], []))
    for role_index, files in enumerate((export.images, export.masks)):
        for key, file in files:
            files_by_key[key][role_index].append(file)
    for images, masks in files_by_key.values():
        add_pair(source, pairs, images, masks)
    used_names = {file.name for _, file in (*export.images, *export.masks)}
    unused_names = [file.name for file in source.media_files if file.name not in used_names]
    pairs.manifest.note_skipped(unused_names, f"other file(s) of the {export.tool_name} layout")
    return pairs


def _find_voc_legend(source: DataSource, masks: _KeyedFiles) -> dict[int, str]:
    file_index = source.file_index
    annotations = {normalize_name(name): name for name in file_index.find_by_suffix(".xml")}
    path_pairs = []
    for _, mask in masks:
        expected_name = _VOC_PATH.sub(r"\1Annotations/\3.xml", remove_suffix(mask.name))
        if annotation := annotations.get(normalize_name(expected_name)):
            path_pairs.append((file_index.get_path(mask.name), file_index.get_path(annotation)))
    return dict(enumerate(VOC_CLASS_NAMES)) if has_voc_classes(path_pairs) else {}


@dataclass(frozen=True)
class _RenumberedMask:
    """An `ExampleSource` that replaces the value i of a mask file with `values[i]`."""

    path: str
    values: tuple[int, ...]

    def __call__(self) -> np.ndarray:
        pixels = compute_pixel_keys(decode_mask(self.path, 2))
        if not 0 <= pixels.min() <= pixels.max() < len(self.values):
            cause = f"it has the value {pixels.max()}, and its label_names.txt has {len(self.values)} name(s)"
            raise create_file_error(self.path, cause, "Export it again.")
        return np.array(self.values, np.min_scalar_type(max(self.values)))[pixels]

    def __str__(self) -> str:
        return self.path


def _renumber_labelme_masks(source: DataSource, manifest: Manifest) -> None:
    """Gives each class name one value in all masks, since labelme numbers the classes of each image separately."""
    config, model_names = source.config, source.model_output_names
    has_unnamed_model = model_names == ("background", "foreground") or (
        model_names and all(map(str.isdecimal, model_names))
    )
    if config.mask_threshold is not None or config.trust_masks or has_unnamed_model:
        return
    paths = [f"{str(entry.mask).rpartition('/')[0]}/label_names.txt" for entry in manifest.entries]
    legends = {path: read_legend(path) for path in paths}
    name_lists = [list(legends[path].names.values()) for path in paths]
    if not describe_conflict(legends):
        manifest.mask_legend = {value: name for names in name_lists for value, name in enumerate(names)}
        return
    name_by_key = {get_legend_key(name): name for names in reversed(name_lists) for name in names}
    keys = sorted(name_by_key, key=lambda key: (key != "background", key))
    manifest.mask_legend = {value: name_by_key[key] for value, key in enumerate(keys)}
    value_by_key = {key: value for value, key in enumerate(keys)}
    manifest.entries = [
        entry._replace(mask=_RenumberedMask(str(entry.mask), tuple(value_by_key[get_legend_key(n)] for n in names)))
        for entry, names in zip(manifest.entries, name_lists, strict=True)
    ]


LAYOUT = Layout(
    "masks as Pascal VOC, CVAT, Cityscapes or labelme store them",
    ("segmentation",),
    _match_source,
    _build_manifest,
)
