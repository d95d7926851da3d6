"""Tiny ImageNet, from Stanford's CS231n: 200 of ImageNet's classes at 64×64."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.builtin.download import Download
from cnf_jax.data.builtin.source import DatasetSource
from cnf_jax.data.dataset import Dataset, Examples, create_labeled_examples, hold_out_validation
from cnf_jax.data.file import MIB, File, create_file_error
from cnf_jax.data.formats.pillow_image import read_rgb_image
from cnf_jax.data.formats.text import read_lines

_ARCHIVE = "tiny-imagenet-200.zip"
_IMAGE_SIZE = (64, 64)
_IDS_FILE, _WORDS_FILE, _ANNOTATIONS_FILE = "wnids.txt", "words.txt", "val_annotations.txt"
_TRAIN_IMAGE = re.compile(r"(n\d{8})_(\d+)\.jpeg")
_EXPECTED = f"the files of {_ARCHIVE}"


class TinyImagenet(DatasetSource):
    """For research only. `test` has no labels, so `val` is the test split; a tenth of `train` is for validation."""

    name = "cnf_jax_tiny_imagenet"
    downloads = (Download(_ARCHIVE, f"http://cs231n.stanford.edu/{_ARCHIVE}", "md5:90528d7ca1a48142e341f4ef8d21d0de"),)
    patterns = (*map(re.escape, (_IDS_FILE, _WORDS_FILE, _ANNOTATIONS_FILE)), _TRAIN_IMAGE.pattern, r"val_\d+\.jpeg")
    max_file_bytes = 16 * MIB

    def parse_files(self, directory: DatasetDirectory) -> Dataset:
        texts = {file.name: file for file in directory.read_unique_files(lambda name: name.endswith(".txt"))}
        directory.require_files((_IDS_FILE, _ANNOTATIONS_FILE), texts, _EXPECTED)
        ids = sorted(set(read_lines(texts[_IDS_FILE]).values()))
        labels = {wnid: label for label, wnid in enumerate(ids)}
        test_labels = _parse_annotations(texts[_ANNOTATIONS_FILE], labels)
        files = directory.read_unique_files(lambda name: name.endswith(".jpeg"))
        images = {file.name: read_rgb_image(file, _IMAGE_SIZE) for file in files}
        # Interleaves the classes, so that every contiguous range of examples is balanced.
        matches = sorted(filter(None, map(_TRAIN_IMAGE.fullmatch, images)), key=lambda match: (int(match[2]), match[1]))
        if unknown_ids := {match[1] for match in matches} - set(ids):
            raise create_file_error(texts[_IDS_FILE].path, f"it lacks {min(unknown_ids)}, which has training images")
        if not matches:
            raise directory.create_missing_error("training images", _EXPECTED)
        directory.require_files(test_labels, images, _EXPECTED)
        train_labels = {match[0]: labels[match[1]] for match in matches}
        train, validation = hold_out_validation(_stack_examples(images, train_labels), size_divisor=10)
        test = _stack_examples(images, test_labels)
        return Dataset(train, test, validation, _parse_class_names(ids, texts.get(_WORDS_FILE)))


def _parse_annotations(file: File, labels: Mapping[str, int]) -> dict[str, int]:
    labels_by_name = {}
    for number, line in read_lines(file).items():
        name, wnid, *_ = *line.split(), ""
        if wnid not in labels:
            raise create_file_error(file.path, f"line {number} has a class id that is not in {_IDS_FILE}")
        labels_by_name[name.lower()] = labels[wnid]
    return labels_by_name


def _stack_examples(images: Mapping[str, np.ndarray], labels: Mapping[str, int]) -> Examples:
    return create_labeled_examples(np.stack([images[name] for name in labels]), np.array(list(labels.values())))


def _parse_class_names(ids: Sequence[str], words: File | None) -> tuple[str, ...]:
    """Returns the first synonym of each class, or its WordNet id if that synonym is missing or not unique."""
    lines = read_lines(words).values() if words else ()
    synonyms = {line.split()[0]: line.split(None, 1)[-1].partition(",")[0] for line in lines}
    names = [synonyms.get(wnid, wnid) for wnid in ids]
    return tuple(name if names.count(name) == 1 else wnid for name, wnid in zip(names, ids, strict=True))
