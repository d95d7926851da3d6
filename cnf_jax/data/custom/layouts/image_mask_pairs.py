"""The layout with one mask file per image. Masks are identified by their names, or else by their pixels."""

import re
from collections import defaultdict

from cnf_jax.data.custom.layouts.base import DataSource, Layout, Match
from cnf_jax.data.custom.layouts.mask_metadata import MISSING_IMAGE_ERROR, MaskPairs, add_pair, apply_mask_metadata
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.mask_detection import DetectedMasks, are_aligned, select_masks_to_drop
from cnf_jax.data.custom.mask_pairing import split_tokens
from cnf_jax.data.custom.named_masks import PairKey, find_image_keys, get_pair_key
from cnf_jax.data.custom.names import format_name_list, normalize_name
from cnf_jax.data.custom.relative_path import RelativePath
from cnf_jax.errors import UserError

_INSTANCE_WORD = re.compile(r"object|instance")


def _match_source(source: DataSource) -> Match | None:
    config, detected = source.config, source.detected_masks
    if not (source.uses_named_masks or detected):
        return None
    match = Match(_format_names((detected or source.partition_by_name).masks), "data.task=segmentation")
    if not detected or config.task is not None:
        return match
    if source.has_label_table:
        image_directories = {image.directories for image in detected.images}
        has_mask_directories = image_directories.isdisjoint(mask.directories for mask in detected.masks)
        is_table_selected = config.labels is not None or config.label_column is not None
        conflicts = detected.is_certain and has_mask_directories and not is_table_selected
        return match._replace(is_conclusive=False) if conflicts else None
    if config.labels != "folders":
        return match
    return None if not detected.is_certain or select_masks_to_drop(source.partition_by_name.images, detected) else match


def _build_manifest(source: DataSource) -> Manifest:
    detected = source.detected_masks
    return apply_mask_metadata(
        source, _pair_detected_masks(source, detected) if detected else _pair_named_masks(source)
    )


def _pair_named_masks(source: DataSource) -> MaskPairs:
    (images, masks), get_path = source.partition_by_name, source.file_index.get_path
    manifest = Manifest([], "segmentation")
    files_by_key: dict[PairKey, tuple[list[RelativePath], list[RelativePath]]] = defaultdict(lambda: ([], []))
    for image in images:
        files_by_key[get_pair_key(image)][0].append(image)
    for mask, keys in zip(masks, find_image_keys(masks, images, match_by_number=True), strict=True):
        if len(keys) > 1:
            candidates = _format_names([files_by_key[key][0][0] for key in keys])
            manifest.errors.append(f"The mask {get_path(mask.name)} matches {candidates}. Give it the stem of one.")
        else:
            files_by_key[keys[0] if keys else get_pair_key(mask)][1].append(mask)
    pairs = MaskPairs(manifest, [])
    for inputs, targets in files_by_key.values():
        add_pair(source, pairs, inputs, targets)
    used_names = {file.name for file in images + masks}
    unused_names = [file.name for file in source.media_files if file.name not in used_names]
    manifest.note_skipped(unused_names, "file(s) in other directories")
    return pairs


def _pair_detected_masks(source: DataSource, detected: DetectedMasks) -> MaskPairs:
    _require_unambiguous_pairs(source, detected)
    images, masks, image_by_mask, _ = detected
    manifest, masks_by_image, get_path = Manifest([], "segmentation"), defaultdict(list), source.file_index.get_path
    selected_masks = _select_mask_series(detected, source.config.label_column)
    manifest.note_skipped(sorted(mask.name for mask in set(masks).difference(selected_masks)), "other mask(s)")
    for mask in selected_masks:
        if mask.name in image_by_mask:
            masks_by_image[image_by_mask[mask.name]].append(mask)
        else:
            manifest.errors.append(MISSING_IMAGE_ERROR.format(get_path(mask.name)))
    for image, image_masks in masks_by_image.items():
        if len(image_masks) > 1:
            raise UserError(
                f"{image.name} has several masks: {_format_names(image_masks, 5)}. Set data.label_column to a "
                "substring that only the paths of the intended masks contain, or merge the masks."
            )
    has_test_masks = any(image.split == "test" for image in masks_by_image)
    image_count = sum(has_test_masks or image.split != "test" for image in images)
    if source.config.task is None and 2 * len(masks_by_image) < image_count:
        raise UserError(
            f"Only {len(masks_by_image):,} of {image_count:,} images have masks ({_format_names(masks)}). Set "
            "data.task=classification to skip the masks, or data.task=segmentation with data.skip_bad_files."
        )
    for image in images:
        if image in masks_by_image:
            mask_path = get_path(masks_by_image[image][0].name)
            manifest.entries.append(Entry(image.name, get_path(image.name), mask=mask_path, split=image.split))
    return MaskPairs(manifest, [image for image in images if image not in masks_by_image])


def _require_unambiguous_pairs(source: DataSource, detected: DetectedMasks) -> None:
    _, masks, image_by_mask, is_certain = detected
    directory, mask_names = source.file_index.get_path(masks[0].name).rpartition("/")[0], _format_names(masks)
    class_advice = "or set data.task=classification if they are examples of a class."
    if 2 * len(image_by_mask) <= len(masks):
        raise UserError(
            f"{directory} seems to contain masks ({mask_names}), but their names do not match one image each. "
            f"Put the images in images/ and the masks in masks/, with the same stems, {class_advice}"
        )
    if source.config.task is not None:
        return
    if not is_certain:
        raise UserError(
            f"The files in {directory} ({mask_names}) could be the masks of "
            f"{_format_names(list(image_by_mask.values()))}. Set data.task=segmentation if they are, {class_advice}"
        )
    pairs = [(image_by_mask[mask.name], mask) for mask in masks if mask.name in image_by_mask]
    if all(_differ_in_first_word(*pair) for pair in pairs) and not are_aligned(source.file_index, pairs):
        raise UserError(
            f"{directory} seems to contain masks ({mask_names}), but their names share only a number with the image "
            f"names. Set data.task=segmentation to pair them by that number, {class_advice}"
        )


def _differ_in_first_word(image: RelativePath, mask: RelativePath) -> bool:
    """Returns whether the paths are like `cells/cell_1` and `masks/mask_1`, which could be two classes."""
    first_tokens = {token for file in (image, mask) for token in split_tokens(file.stem)[:1]}
    return image.directories != mask.directories and sum(map(str.isalpha, first_tokens)) == 2


def _select_mask_series(detected: DetectedMasks, label_column: str | tuple[str, ...] | None) -> list[RelativePath]:
    """If images have several masks, returns those with `label_column` in their paths, or else the class masks."""
    masks = detected.masks
    if len(set(detected.image_by_mask.values())) == len(detected.image_by_mask):
        return masks
    if label_column:
        substring = normalize_name(label_column if isinstance(label_column, str) else ",".join(label_column))
        return [mask for mask in masks if substring in normalize_name(mask.name)] or masks
    return [mask for mask in masks if not _INSTANCE_WORD.search(normalize_name(mask.name))] or masks


def _format_names(files: list[RelativePath], max_count: int = 3) -> str:
    return format_name_list((file.name for file in files), max_count)


LAYOUT = Layout("images/ and masks/ with the same file stems", ("segmentation",), _match_source, _build_manifest)
