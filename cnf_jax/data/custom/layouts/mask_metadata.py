"""Applies the split lists and the class names that are stored next to pairs of images and masks."""

from typing import NamedTuple

from cnf_jax.data.custom.augmented_copies import group_augmented_copies
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.mask_legends import is_legend_name, read_mask_legend
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.custom.relative_path import RelativePath
from cnf_jax.data.custom.split_lists import is_split_list_name, read_split_lists

MISSING_IMAGE_ERROR = "The mask {} has no image with the same stem."


class MaskPairs(NamedTuple):
    manifest: Manifest
    unpaired_images: list[RelativePath]  # each is an error, unless the split lists exclude it


def add_pair(source: DataSource, pairs: MaskPairs, images: list[RelativePath], masks: list[RelativePath]) -> None:
    """Adds the `images` and `masks` that share a stem to `pairs`: as an entry if there is one of each."""
    paths = [source.file_index.get_path(file.name) for file in images + masks]
    if len(images) == len(masks) == 1:
        pairs.manifest.entries.append(Entry(images[0].name, paths[0], mask=paths[1], split=images[0].split))
    elif not masks:
        pairs.unpaired_images.extend(images)
    elif not images:
        pairs.manifest.errors += map(MISSING_IMAGE_ERROR.format, paths)
    else:
        pairs.manifest.errors.append(f"These files share a stem: {', '.join(paths)}. Keep one image and one mask.")


def apply_mask_metadata(source: DataSource, pairs: MaskPairs) -> Manifest:
    """Completes and returns the manifest of `pairs`. `data.labels=folders` disables the split lists and groups."""
    (manifest, unpaired_images), config = pairs, source.config
    has_test_masks = any(entry.split == "test" for entry in manifest.entries)
    test_names = [image.name for image in unpaired_images if image.split == "test" and not has_test_masks]
    manifest.note_skipped(test_names, "test image(s) without masks")
    unpaired_names = sorted({image.name for image in unpaired_images}.difference(test_names))
    if config.labels != "folders":
        unpaired_names = _apply_split_lists(source, manifest, unpaired_names, test_names)
        if config.groups is None:
            manifest.entries = list(map(group_augmented_copies, manifest.entries))
    paths = map(source.file_index.get_path, unpaired_names)
    manifest.errors += (f"The image {path} has no mask with the same stem." for path in paths)
    if manifest.errors:  # the missing images or masks may exist in an unsupported format
        manifest.errors[:0] = source.file_index.describe_unsupported_files()
    if manifest.entries and config.mask_threshold is None and not manifest.mask_legend:
        manifest.mask_legend = read_mask_legend(source.file_index, allow_conflicts=config.trust_masks)
    text_names = source.file_index.find_by_suffix(".txt", ".yaml")
    return source.complete_manifest(manifest, filter(lambda x: is_legend_name(x) or is_split_list_name(x), text_names))


def _apply_split_lists(
    source: DataSource, manifest: Manifest, unpaired_names: list[str], test_names: list[str]
) -> list[str]:
    """Sets the splits of `manifest` unless directories define them. Returns the `unpaired_names` that need a mask."""
    names = [entry.name for entry in manifest.entries]
    listed = read_split_lists(source.file_index, names + unpaired_names + test_names, "Segmentation")
    manifest.errors += listed.errors
    manifest.note_skipped(listed.unmatched_lists, "list(s) that name none of the images")
    split_by_name = listed.split_by_name
    if not split_by_name or any(entry.split for entry in manifest.entries):
        return unpaired_names
    if "train" in split_by_name.values():
        manifest.note_skipped([name for name in names if name not in split_by_name], "image(s) that no list names")
        manifest.entries = [entry for entry in manifest.entries if entry.name in split_by_name]
    default_split = "train" if any(split_by_name.values()) else None
    manifest.entries = [
        entry._replace(split=split_by_name.get(entry.name) or default_split) for entry in manifest.entries
    ]
    if listed.repeated_names:
        manifest.notes.append(
            f"{len(listed.repeated_names):,} image(s) are listed in two splits, and are used only in the later of "
            f"train, validation and test: {format_name_list(listed.repeated_names)}."
        )
    has_test_masks = any(entry.split == "test" for entry in manifest.entries)
    required_names = {name for name, split in split_by_name.items() if has_test_masks or split != "test"}
    skipped_names = [name for name in unpaired_names if name not in required_names]
    manifest.note_skipped(skipped_names, "unlisted or test image(s) without masks")
    return [name for name in unpaired_names if name in required_names]
