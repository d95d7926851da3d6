"""The layout of images with annotation files, which give masks if they have polygons, and otherwise boxes."""

from dataclasses import replace

from cnf_jax.data.custom.annotations.rasterization import IGNORED_VALUE, AnnotationMask
from cnf_jax.data.custom.annotations.records import AnnotationSet
from cnf_jax.data.custom.annotations.registry import find_annotation_files, read_annotations
from cnf_jax.data.custom.augmented_copies import group_augmented_copies
from cnf_jax.data.custom.layouts.base import DataSource, Layout, Match
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.names import format_name_list, get_class_key
from cnf_jax.data.custom.split_lists import read_split_lists
from cnf_jax.data.custom.table_columns import list_target_candidates
from cnf_jax.errors import UserError

_RESERVED_VALUES = {"background": 0, "_background_": 0, "__background__": 0, "__ignore__": IGNORED_VALUE}
_MAX_PRESERVED_ID = 254  # 255 conventionally marks unlabeled pixels


def _match_source(source: DataSource) -> Match | None:
    """Mask files take precedence, and without `data.task` so do labels, unless `data.labels` names an annotation."""
    if (found := next(find_annotation_files(source), None)) is None:
        return None
    (annotation_format, names), config = found, source.config
    match = Match(format_name_list(names), "data.task=segmentation")
    is_selected = config.labels is not None and config.labels not in source.table_names
    if is_selected or config.task == "detection":
        return match
    if source.uses_named_masks or source.detected_masks:
        return None
    if annotation_format.name == "CSV":
        return match if config.label_column is None else None
    if config.task is not None:
        return match
    if not _has_labels(source):
        directory_keys = set(map(get_class_key, source.directory_labels.values()))
        if len(directory_keys) < 2:
            return match
        annotations = read_annotations(source)
        if annotations and not directory_keys.issubset(map(get_class_key, annotations.category_ids)):
            selector = match.selector if annotations.has_regions else "data.task=detection"
            return match._replace(selector=selector, is_conclusive=False)  # the directories may be batches of images
    source.notes.append(
        f"The {annotation_format.name} annotations are not read, since a table or the directories have labels. "
        "To train on them, set data.task=segmentation or data.task=detection."
    )
    return None


def _has_labels(source: DataSource) -> bool:
    """Returns whether a table provides targets for classification or regression."""
    regression_config = replace(source.config, task="regression")
    return source.has_label_table or bool(list_target_candidates(source.table_rows, regression_config))


def _build_manifest(source: DataSource) -> Manifest:
    annotations = _read_objects(source)
    if source.config.task == "detection" or not annotations.has_regions:
        manifest = _list_boxes(source, annotations)
    else:
        manifest = _list_masks(annotations)
    read_names = set(annotations.file_names)
    file_index = source.file_index._replace(files=[name for name in source.file_index.files if name not in read_names])
    replace(source, file_index=file_index, config=replace(source.config, labels=None)).complete_manifest(manifest)
    if source.config.groups is None:
        manifest.entries = list(map(group_augmented_copies, manifest.entries))
    return manifest


def _read_objects(source: DataSource) -> AnnotationSet:
    annotations, root = read_annotations(source), source.file_index.root
    if not annotations or not any(image.objects for image in annotations.images):
        errors = annotations.errors if annotations else []
        Manifest([], errors=errors).raise_collected_errors(skip_bad_files=False, has_examples=False)
        raise UserError(f"The annotation files in {root} have no polygons or boxes. Export them with their objects.")
    if source.config.task == "segmentation" and not annotations.has_regions:
        raise UserError(
            f"The {annotations.format_name} annotations in {root} hold boxes without polygons, and segmentation "
            "needs polygons or masks. Export the annotations with their polygons, or set data.task=detection."
        )
    return annotations


def _list_boxes(source: DataSource, annotations: AnnotationSet) -> Manifest:
    """Pascal VOC's split lists apply to annotations that define no splits themselves."""
    manifest, images = Manifest([], "detection", annotations.notes, annotations.errors), annotations.images
    if not any(image.split for image in images):
        listed = read_split_lists(source.file_index, [file.name for file in source.media_files], "Main")
        manifest.errors += listed.errors
        if split_by_name := listed.split_by_name:
            unlisted_names = [image.name for image in images if image.name not in split_by_name]
            manifest.note_skipped(unlisted_names, "image(s) that no split list names")
            images = [
                image._replace(split=split_by_name[image.name]) for image in images if image.name in split_by_name
            ]
    manifest.entries = [Entry(image.name, image.source, split=image.split, annotation=image) for image in images]
    manifest.class_names = tuple(annotations.category_ids)
    return manifest


def _list_masks(annotations: AnnotationSet) -> Manifest:
    value_by_class = _assign_mask_values(annotations.category_ids)
    manifest = Manifest([], "segmentation", annotations.notes, annotations.errors)
    manifest.mask_legend = {0: "background"} | {value: name for name, value in value_by_class.items() if value > 0}
    for image in annotations.images:
        values = {item.class_name: value_by_class[item.class_name] for item in image.objects}
        manifest.entries.append(Entry(image.name, image.source, mask=AnnotationMask(image, values), split=image.split))
    if names := [
        image.name for image in annotations.images if not all(item.polygons or item.rle for item in image.objects)
    ]:
        manifest.notes.append(f"The pixels in boxes without a polygon are ignored, in {format_name_list(names)}.")
    manifest.notes.append("The polygons are read as masks. For their boxes, set data.task=detection.")
    return manifest


def _assign_mask_values(category_ids: dict[str, int | None]) -> dict[str, int]:
    """Returns the mask value of each class: its category id if all ids are usable as such, or else its number."""
    reserved = {name: _RESERVED_VALUES[key] for name in category_ids if (key := name.lower()) in _RESERVED_VALUES}
    values = {name: category_id or 0 for name, category_id in category_ids.items() if name not in reserved}
    if len(set(values.values())) < len(values) or not all(0 < value <= _MAX_PRESERVED_ID for value in values.values()):
        values = {name: number for number, name in enumerate(values, start=1)}
    return values | reserved


LAYOUT = Layout(
    "images with annotations from COCO, labelme, CVAT, YOLO or Pascal VOC, or a CSV of boxes",
    ("segmentation", "detection"),
    _match_source,
    _build_manifest,
)
