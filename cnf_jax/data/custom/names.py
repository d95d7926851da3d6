"""Normalizes file names, split names and labels, which vary in letter case, Unicode form and wording."""

import functools
import re
import unicodedata
from collections.abc import Iterable

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_JOINED_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_WORDS)})(?=set|data|im(age|g)s|masks|labels|annot|[xy]$)")
_PRESERVED_FORMS = ("<super>", "<sub>", "<font>", "<circle>", "<fraction>")  # NFKC would turn x² into x2


def normalize_name(name: str) -> str:
    """Returns `name` in NFC, case-folded, and without surrounding whitespace."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def remove_suffix(name: str) -> str:
    """Returns `name` without its file suffix. `.nii.gz` counts as one suffix."""
    return re.sub(r"\.[^./]*(\.gz)?$", "", name, flags=re.IGNORECASE)


def split_words(name: str) -> list[str]:
    """Returns the normalized words of `name`. A split word is separated from a known noun, as in `TrainSet`."""
    return re.findall(r"[^\W\d_]+", _JOINED_SPLIT_WORD.sub(r"\1 ", normalize_name(name)))


def remove_split_words(name: str) -> str:
    """Returns the letters of `name` without any split word, such as `images` for `train_images`."""
    return "".join(word for word in split_words(name) if word not in SPLIT_WORDS)


@functools.lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Returns the split in a name such as `Val`, `train_images` or `test2017`, or None unless it has exactly one."""
    splits = {SPLIT_WORDS[word] for word in split_words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


@functools.lru_cache(maxsize=65536)
def normalize_label(label: str) -> str:
    """Returns `label` in NFC, with single spaces, and with full-width characters and ligatures replaced."""
    if not label.isascii():
        label = "".join(
            char
            if unicodedata.decomposition(char).startswith(_PRESERVED_FORMS)
            else unicodedata.normalize("NFKC", char)
            for char in label
        )
    return " ".join(unicodedata.normalize("NFC", label).split())


@functools.lru_cache(maxsize=65536)
def get_class_key(label: str) -> str:
    """Returns a key that is equal for the spellings of one class: `Cat` and `cat`, or `01`, `1` and `1.0`."""
    key = normalize_label(label).lower()
    return str(int(number[1])) if (number := re.fullmatch(r"([-+]?\d{1,18})(?:[.,]0{1,2})?", key)) else key


def format_name_list(names: Iterable[object], max_count: int = 3) -> str:
    """Joins the first `max_count` of `names` for a message, and counts the rest."""
    texts = list(map(str, names))
    return ", ".join(texts[:max_count]) + (f" and {len(texts) - max_count:,} more" if len(texts) > max_count else "")
