"""The layout of the Medical Segmentation Decathlon and of nnU-Net: `imagesTr/`, `labelsTr/` and `dataset.json`."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from cnf_jax.data.custom.layouts.base import DataSource, Layout, Match
from cnf_jax.data.custom.manifest import Entry, Manifest
from cnf_jax.data.custom.names import format_name_list, normalize_name
from cnf_jax.data.custom.relative_path import RelativePath
from cnf_jax.data.custom.volume_files import CHANNEL_STEM, ChannelFiles, create_channel_error
from cnf_jax.data.file import MIB, File, read_bytes, wrap_decode_errors
from cnf_jax.data.formats.registry import ExampleSource, is_volume_source
from cnf_jax.data.formats.text import read_text
from cnf_jax.errors import UserError

_SPLITS = {"tr": "train", "va": "validation", "val": "validation", "ts": "test"}
_DIRECTORY = re.compile(rf"(images|labels)({'|'.join(_SPLITS)})", re.IGNORECASE)
_MAX_DESCRIPTION_BYTES = 16 * MIB


class DatasetRoot(NamedTuple):
    prefix: str  # the directories above `imagesTr`, with a trailing slash unless there are none
    files: dict[tuple[str, str], list[RelativePath]]  # by "images" or "labels", and by split


class Description(NamedTuple):
    """The content of `dataset.json`."""

    legend: dict[int, str]
    modalities: tuple[str, ...] = ()
    ignore_label: int | None = None


def find_dataset_root(source: DataSource) -> DatasetRoot | None:
    """Returns the directory that has both images and labels of a split. Raises `UserError` if there are several."""
    files_by_prefix: dict[str, dict[tuple[str, str], list[RelativePath]]] = defaultdict(lambda: defaultdict(list))
    for file in source.media_files:
        if file.directories and (match := _DIRECTORY.fullmatch(file.directories[-1])):
            prefix = "".join(f"{name}/" for name in file.directories[:-1])
            files_by_prefix[prefix][match[1].lower(), _SPLITS[match[2].lower()]].append(file)
    roots = [
        DatasetRoot(prefix, files)
        for prefix, files in files_by_prefix.items()
        if any(role == "labels" and ("images", split) in files for role, split in files)
    ]
    if len(roots) > 1:
        names = format_name_list(root.prefix or "./" for root in roots)
        raise UserError(f"{source.file_index.root} has {len(roots)} data sets: {names}. Set data.dir to one of them.")
    return roots[0] if roots else None


def read_description(source: DataSource, root: DatasetRoot) -> Description:
    """Reads `dataset.json`, whose labels map values to names (Decathlon), or names to values (nnU-Net v2)."""
    names = [name for name in source.file_index.files if _is_description(name, root)]
    if not names:
        return Description({})
    path = Path(source.file_index.get_path(names[0]))
    with wrap_decode_errors(path, "a dataset.json of the Decathlon or nnU-Net"):
        fields = json.loads(read_text(File(path, read_bytes(path, _MAX_DESCRIPTION_BYTES))))
        channel_names = fields.get("channel_names") or fields.get("modality") or {}
        if not isinstance(channel_names, dict):
            channel_names = dict(enumerate([channel_names] if isinstance(channel_names, str) else channel_names))
        modalities = tuple(str(channel_names[key]).strip().upper() for key in sorted(channel_names, key=int))
        legend = _parse_labels(fields.get("labels", {}))
    ignore_label = next((value for value, name in legend.items() if normalize_name(name) == "ignore"), None)
    return Description(
        {value: name for value, name in legend.items() if value != ignore_label}, modalities, ignore_label
    )


def _is_description(name: str, root: DatasetRoot) -> bool:
    return name.lower() == f"{root.prefix}dataset.json".lower()


def _parse_labels(labels: dict[str, Any]) -> dict[int, str]:
    """A value that occurs only in regions of several values is named by its number."""
    if all(key.strip().isdecimal() for key in labels):
        return {int(value): str(name) for value, name in labels.items()}
    regions = {name: values if isinstance(values, list) else [values] for name, values in labels.items()}
    numbers = {int(value): str(value) for values in regions.values() for value in values}
    return numbers | {int(values[0]): name for name, values in regions.items() if len(values) == 1}


def _match_source(source: DataSource) -> Match | None:
    root = find_dataset_root(source)
    return root and Match(f"{root.prefix}imagesTr", "data.task=segmentation")


def _build_manifest(source: DataSource) -> Manifest:
    root, get_path = find_dataset_root(source), source.file_index.get_path
    assert root is not None
    description = read_description(source, root)
    manifest = Manifest([], "segmentation", mask_legend=description.legend)
    for split in dict.fromkeys(_SPLITS.values()):
        images, masks = root.files["images", split], root.files["labels", split]
        if not masks:
            manifest.note_skipped([image.name for image in images], f"{split} image(s) without masks")
            continue
        masks_by_case = defaultdict(list)
        for mask in masks:
            masks_by_case[mask.stem].append(get_path(mask.name))
        channels_by_case = _group_channels(images, set(masks_by_case))
        channel_count = max(map(len, channels_by_case.values()), default=0)
        for case in sorted(masks_by_case.keys() - channels_by_case.keys()):
            manifest.errors.append(f"The mask {masks_by_case[case][0]} has no image with the same case name.")
        for case, channels in channels_by_case.items():
            indices, names = zip(*sorted(channels), strict=True)
            paths, mask_paths = tuple(map(get_path, names)), masks_by_case.get(case, [])
            if len(mask_paths) != 1:
                manifest.errors.append(f"The image {paths[0]} has {len(mask_paths)} masks named {case}; expected 1.")
            elif indices != tuple(range(channel_count)):
                manifest.errors.append(str(create_channel_error(paths[0], indices, channel_count)))
            else:
                input_source = _create_input_source(paths, description.modalities)
                manifest.entries.append(Entry(names[0], input_source, mask=mask_paths[0], split=split))
    return source.complete_manifest(manifest, (name for name in source.file_index.files if _is_description(name, root)))


def _group_channels(images: list[RelativePath], mask_stems: set[str]) -> dict[str, list[tuple[int, str]]]:
    """Returns the channel index and the name of the files of each case. `a_0001` is a case if a mask has that stem."""
    matches = [None if image.stem in mask_stems else CHANNEL_STEM.fullmatch(image.stem) for image in images]
    has_channel_files = any(match and match[1] in mask_stems for match in matches)
    channels_by_case = defaultdict(list)
    for image, match in zip(images, matches, strict=True):
        case, index = (match[1], int(match[2])) if match and has_channel_files else (image.stem, 0)
        channels_by_case[case].append((index, image.name))
    return channels_by_case


def _create_input_source(paths: tuple[str, ...], modalities: tuple[str, ...]) -> ExampleSource:
    if all(map(is_volume_source, paths)):
        return ChannelFiles(paths, modalities)
    if len(paths) > 1:
        raise UserError(f"Only NIfTI files can be separate channels, not {paths[0]}. Save each case as one TIFF.")
    return paths[0]


LAYOUT = Layout("imagesTr/ and labelsTr/, as for nnU-Net", ("segmentation",), _match_source, _build_manifest)
