"""The interface of a layout, and the data source that layouts inspect."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.label_validation import MULTILABEL
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.mask_detection import DetectedMasks, detect_masks, select_masks_to_drop
from cnf_jax.data.custom.named_masks import ImagesAndMasks, find_named_masks
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.custom.recordings import load_recordings
from cnf_jax.data.custom.relative_path import RelativePath, infer_directory_labels, remove_files
from cnf_jax.data.custom.table_columns import apply_split_and_group_columns, list_target_candidates
from cnf_jax.data.custom.tables import TABLE_SUFFIXES, FileLookup, TableRow, read_table
from cnf_jax.errors import UserError

LABEL_TASKS = ("classification", "regression")
ALL_TASKS = (*LABEL_TASKS, "segmentation")


class Match(NamedTuple):
    """The result of a layout that recognizes a data source."""

    evidence: str  # what the layout found, for the error that reports a conflict
    selector: str  # the `data.*` key and value that select the layout
    is_conclusive: bool = True  # if True, the layouts after this one in `LAYOUTS` are not tried


class Layout(NamedTuple):
    """One way to store examples. To add a layout, define one in a new module and list it in `registry.LAYOUTS`."""

    description: str
    task_names: tuple[str, ...]  # the values of `data.task` for which the layout is tried
    match_source: Callable[["DataSource"], Match | None]
    build_manifest: Callable[["DataSource"], Manifest]


@dataclass
class DataSource:
    """The input of a layout. The analyses that several layouts share are computed on first use."""

    file_index: FileIndex
    config: CustomDataConfig
    media_files: list[RelativePath] = field(default_factory=list)  # the files in a supported input format
    tfds_name: str | None = None
    model_output_names: tuple[str, ...] = ()  # set for evaluation; they select the columns of values or flags
    model_channel_names: tuple[str, ...] = ()  # set for evaluation; they select the columns of recordings
    has_recordings: bool = False  # whether `media_files` are CSV files with one series each
    notes: list[str] = field(default_factory=list, init=False)  # `complete_manifest` adds them to the manifest

    @cached_property
    def partition_by_name(self) -> ImagesAndMasks:
        if self.has_recordings:
            return ImagesAndMasks(self.media_files, [])
        return find_named_masks(self.media_files, self.config)

    @property
    def uses_named_masks(self) -> bool:
        return bool(self.partition_by_name.masks) and self.config.task in (None, "segmentation")

    @cached_property
    def detected_masks(self) -> DetectedMasks | None:
        """The masks that only their pixels identify. Computing this decodes a sample of the files."""
        if self.uses_named_masks or self.has_recordings:
            return None
        return detect_masks(self.file_index, self.partition_by_name.images)

    @cached_property
    def partition_for_labels(self) -> ImagesAndMasks:
        """The inputs if the targets are labels, and the masks that are then skipped."""
        images, masks = self.partition_by_name
        if not (detected := self.detected_masks):
            return ImagesAndMasks(images, masks)
        masks = masks + (detected.confirmed_masks if self.has_label_table else select_masks_to_drop(images, detected))
        return ImagesAndMasks(remove_files(images, masks), masks)

    @cached_property
    def directory_labels(self) -> dict[str, str]:
        return infer_directory_labels(self.partition_for_labels.images)

    @property
    def table_names(self) -> list[str]:
        """The names of all tables, except recordings and the submission templates of competitions."""
        names = set(self.file_index.find_by_suffix(*TABLE_SUFFIXES)).difference(file.name for file in self.media_files)
        return sorted(name for name in names if "submission" not in name.lower())

    @cached_property
    def table_rows(self) -> list[TableRow]:
        """The rows of the table `config.labels`, or else of all tables."""
        labels = self.config.labels
        names = self.table_names if labels in (None, "folders") else [str(labels)]
        if not names:
            return []
        masks = self.detected_masks.confirmed_masks if self.detected_masks else []
        lookup, rows = FileLookup(remove_files(self.partition_by_name.images, masks)), []
        for name in names:
            try:
                rows += read_table(self.file_index.root, name, lookup, self.config.file_column)
            except UserError as error:
                if labels is None:
                    advice = "To use the directories without this table, set data.labels=folders."
                    raise UserError(f"{error} {advice}") from error
                if labels != "folders":
                    raise
                self.notes.append(f"Skipped a table. {error}")
        return rows

    @cached_property
    def has_label_table(self) -> bool:
        if self.config.labels == "folders" or not self.table_rows:
            return False
        is_requested = self.config.label_column or self.config.task == MULTILABEL
        return bool(is_requested or list_target_candidates(self.table_rows, self.config))

    def complete_manifest(self, manifest: Manifest, read_names: Iterable[str] = ()) -> Manifest:
        """Adds the splits and groups from any tables to `manifest`, with notes on unread files, and returns it."""
        if self.table_rows:
            apply_split_and_group_columns(manifest, self.table_rows, self.config)
        if self.has_recordings:
            load_recordings(manifest, self.model_channel_names, self.config.channels)
        manifest.notes += self.notes
        used_names = {*(file.name for file in self.media_files), *self.file_index.find_by_suffix(*TABLE_SUFFIXES)}
        if other_names := set(self.file_index.files).difference(used_names, read_names):
            manifest.notes.append(f"Files of other types are not read: {format_suffix_counts(other_names)}.")
        return manifest


def format_suffix_counts(names: Iterable[str]) -> str:
    counts = Counter(PurePosixPath(name).suffix.lower() or "without a suffix" for name in sorted(names))
    return format_name_list((f"{count:,} {suffix}" for suffix, count in counts.most_common()), 8)
