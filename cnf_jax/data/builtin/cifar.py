"""The binary versions of CIFAR-10 and CIFAR-100: records of label bytes and the RGB planes of a 32×32 image."""

import re

import numpy as np

from cnf_jax.data.builtin.directory import DatasetDirectory
from cnf_jax.data.builtin.download import Download
from cnf_jax.data.builtin.source import DatasetSource
from cnf_jax.data.dataset import Dataset, Examples, create_labeled_examples, create_numbered_names, hold_out_validation
from cnf_jax.data.file import MIB, File, create_file_error
from cnf_jax.data.formats.text import read_lines
from cnf_jax.errors import UserError


def _create_download(class_count: int, sha256: str) -> Download:
    name = f"cifar-{class_count}-binary.tar.gz"
    return Download(name, f"https://www.cs.toronto.edu/~kriz/{name}", f"sha256:{sha256}")


class _Cifar(DatasetSource):
    max_file_bytes = 256 * MIB
    train_files: tuple[str, ...]
    test_file: str
    names_file: str
    default_class_names: tuple[str, ...]  # used if `names_file` is missing
    label_bytes: int  # per record; the last one is the class, which in CIFAR-100 is the fine label

    def parse_files(self, directory: DatasetDirectory) -> Dataset:
        files = {file.name: file for file in directory.read_unique_files()}
        if not files and any(DatasetDirectory(directory.root, ["data_batch_1"], self.max_file_bytes).read_files()):
            raise UserError(
                f"{directory.root} contains the Python version of CIFAR-10, whose pickles could execute code when "
                f"loaded. Replace it with {self.downloads[0].url}, or unset data.dir to download that."
            )
        expected = f"the files of {self.downloads[0].name} (not the Python version, whose pickles could execute code)"
        directory.require_files((*self.train_files, self.test_file), files, expected)
        class_names = self._parse_class_names(files.get(self.names_file))
        train, validation = hold_out_validation(
            self._parse_batches([files[name] for name in self.train_files]), size_divisor=10
        )
        return Dataset(train, self._parse_batches([files[self.test_file]]), validation, class_names)

    def _parse_class_names(self, file: File | None) -> tuple[str, ...]:
        if file is None:
            return self.default_class_names
        names, class_count = tuple(read_lines(file).values()), len(self.default_class_names)
        if len(names) != class_count:  # an extra line would shift every name
            advice = f"Expected {class_count} class names, one per line."
            raise create_file_error(file.path, f"it has {len(names)} lines of text", advice)
        return names

    def _parse_batches(self, files: list[File]) -> Examples:
        record = np.dtype([("labels", np.uint8, (self.label_bytes,)), ("planes", np.uint8, (3, 32, 32))])
        images, labels, class_count = [], [], len(self.default_class_names)
        for file in files:
            if not file.content or len(file.content) % record.itemsize:
                sizes = f"{len(file.content):,} bytes for records of {record.itemsize:,}"
                raise create_file_error(file.path, f"it is truncated or not CIFAR-{class_count}, with {sizes}")
            records = np.frombuffer(file.content, record)
            labels.append(records["labels"][:, -1])
            if (max_label := labels[-1].max()) >= class_count:
                raise create_file_error(file.path, f"it has the label {max_label}; expected 0 to {class_count - 1}")
            images.append(np.stack(list(records["planes"].swapaxes(0, 1)), axis=-1))
        return create_labeled_examples(np.concatenate(images), np.concatenate(labels))


class Cifar10(_Cifar):
    """32×32 photographs, by Krizhevsky, Nair and Hinton. The last tenth of the training files is for validation."""

    name = "cnf_jax_cifar10"
    downloads = (_create_download(10, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),)
    train_files = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
    test_file, names_file, label_bytes = "test_batch.bin", "batches.meta.txt", 1
    patterns = tuple(map(re.escape, (*train_files, test_file, names_file)))
    default_class_names = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class Cifar100(_Cifar):
    """32×32 photographs, by Krizhevsky, Nair and Hinton, with their fine labels. The last tenth is for validation."""

    name = "cnf_jax_cifar100"
    downloads = (_create_download(100, "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),)
    train_files = ("train.bin",)
    test_file, names_file, label_bytes = "test.bin", "fine_label_names.txt", 2
    patterns = tuple(map(re.escape, (*train_files, test_file, names_file)))
    default_class_names = create_numbered_names(100)
