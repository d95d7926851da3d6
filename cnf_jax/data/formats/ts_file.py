"""The .ts format of aeon and sktime, in which the UCR, UEA and Monash archives are distributed."""

import re
from pathlib import Path

import numpy as np

from cnf_jax.data.file import File, create_file_error, read_bytes
from cnf_jax.data.formats.series import Series, SeriesFile, cast_to_float32
from cnf_jax.data.formats.text import read_lines, read_text_prefix

_COMMENT_PREFIXES = ("#", "%")
_TAG = re.compile(r"^\s*@(problemname|classlabel|targetlabel|univariate|data)(\s|$)", re.IGNORECASE | re.MULTILINE)
_TIMESTAMP = re.compile(r"\([^(),]*,")


def is_ts_file(path: Path) -> bool:
    """Returns whether `path` has the header of a series file. TypeScript and MPEG streams have the same suffix."""
    text = read_text_prefix(path).lstrip()
    return text.startswith((*_COMMENT_PREFIXES, "@")) and _TAG.search(text) is not None


def read_ts_file(path: Path) -> SeriesFile:
    lines = (
        (number, line)
        for number, line in read_lines(File(path, read_bytes(path))).items()
        if not line.startswith(_COMMENT_PREFIXES)
    )
    tags: dict[str, list[str]] = {}
    for _, line in lines:
        tag, *arguments = line.lower().split()
        tags[tag] = arguments
        if tag == "@data" or not tag.startswith("@"):
            break
    if "@data" not in tags:
        raise create_file_error(path, "its header does not end with @data", "Expected the .ts format of aeon.")
    true_tags = {tag for tag, arguments in tags.items() if arguments[:1] == ["true"]}
    task_name = "regression" if "@targetlabel" in true_tags else "classification"
    has_labels = not true_tags.isdisjoint(("@targetlabel", "@classlabel"))
    series: list[Series] = []
    labels = []
    for number, line in lines:
        text, _, label = line.rpartition(":") if has_labels else (line, "", "")
        try:
            if has_labels and (not text or "," in label):
                raise ValueError("it does not end with a colon and a label")
            values = _parse_channels(_TIMESTAMP.sub("", text).replace(")", "") if "@timestamps" in true_tags else text)
            if series and values.shape[1] != (channel_count := series[0].values.shape[1]):
                raise ValueError(f"it has {values.shape[1]} channel(s), and the first series has {channel_count}")
        except ValueError as error:
            raise create_file_error(path, f"line {number} is invalid: {error!s:.100}", "Correct the line.") from error
        series.append(Series(values, f"{path}[{len(series)}]"))
        labels.append(label.strip())
    if not series:
        raise create_file_error(path, "it has no series after @data")
    return SeriesFile(series, labels if has_labels else None, task_name)


def _parse_channels(text: str) -> np.ndarray:
    """Returns [length, channels] for a `text` such as `1,2,?:4,5,6`."""
    channels = [channel.split(",") for channel in text.replace("?", "nan").split(":")]
    if len(lengths := set(map(len, channels))) > 1:
        raise ValueError(f"its channels have {min(lengths)} to {max(lengths)} values; write ? for each missing one")
    return cast_to_float32(np.array(channels, np.float64)).T
