"""Reads the files in which annotation tools name the values or the colors of masks."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from cnf_jax.data.custom.file_index import FileIndex
from cnf_jax.data.custom.names import get_class_key, normalize_label
from cnf_jax.data.custom.split_lists import read_nonblank_lines
from cnf_jax.data.file import MIB
from cnf_jax.data.formats.registry import SUFFIXES
from cnf_jax.data.mask_encoding import is_color_key, pack_colors, unpack_color
from cnf_jax.errors import UserError

MAX_LEGEND_BYTES = 16 * MIB
_MAX_LINE_LENGTH = 300
_CHANNEL_INDICES = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}
_FIRST_VALUES = {"ignore": -1, "background": 0, "bg": 0, "void": 0, "unlabeled": 0, "unlabelled": 0}
_LEGEND_FILE = re.compile(r"_?((label|class)(s|es|_?names|_?map|_?colou?rs|_dict)\.(txt|csv)|info\.yaml)")
_CELL = re.compile(r'\s*(?:"((?:[^"]|"")*)"\s*|([^,;:|\t]*))(?:[,;:|\t]|$)')
_QUOTED_DELIMITER = re.compile(r'"[,;\t]"?|[,;\t]"')
_NUMBER = re.compile(r"-?\d{1,9}(\.0+)?")
_SPACE_SEPARATED_ROW = re.compile(r"(?:(\d{1,3})\s+(\d{1,3})\s+(\d{1,3})|(\d{1,9}))\s+([^\s,;:|].*)")
_SPACE_SEPARATED_COLOR = re.compile(r"\(?(?<!\d)(\d{1,3}),? +(\d{1,3}),? +(\d{1,3})\)?$")


class LegendFile(NamedTuple):
    names: dict[int, str]  # by mask value or packed color
    has_certain_keys: bool  # if False, `names` serve only to detect conflicts


def get_legend_key(name: str) -> str:
    """Returns a key that is equal for the spellings of one class, including `background` and `_background_`."""
    return get_class_key(name.strip("_") or name)


def is_legend_name(name: str) -> bool:
    file_name = name.rpartition("/")[2].lower()
    return bool(_LEGEND_FILE.fullmatch(file_name)) and file_name != "labels.csv"  # which is a table of examples


def _find_legends(file_index: FileIndex) -> list[dict[str, LegendFile]]:
    """Returns the legends by path, in one group per file name."""
    groups: dict[str, dict[str, LegendFile]] = defaultdict(dict)
    for name in file_index.find_by_suffix(".txt", ".csv", ".yaml"):
        if is_legend_name(name):
            path = file_index.get_path(name)
            groups[name.rpartition("/")[2].lower()][path] = read_legend(path)
    return [groups[file_name] for file_name in sorted(groups)]


def describe_conflict(legends: Mapping[str, LegendFile]) -> str | None:
    """Describes a mask value or a class name that has different meanings in two of `legends`, if there is one."""
    first_uses: dict[int | str, tuple[int, str, str]] = {}
    for path, legend in legends.items():
        for key, name in legend.names.items():
            for subject in (key, get_legend_key(name)):
                first_key, first_name, first_path = first_uses.setdefault(subject, (key, name, path))
                if get_legend_key(legends[first_path].names.get(key, "")) != get_legend_key(name):
                    first_value, value = (
                        unpack_color(each) if is_color_key(each) else each for each in (first_key, key)
                    )
                    return f"{first_value} is {first_name!r} in {first_path}, and {value} is {name!r} in {path}"
    return None


def read_mask_legend(file_index: FileIndex, allow_conflicts: bool) -> dict[int, str]:
    """Returns the class name of each mask key. Conflicting legends give no names, or else raise `UserError`."""
    merged_legends = []
    for legends in _find_legends(file_index):
        if conflict := describe_conflict(legends):
            if allow_conflicts:
                return {}
            raise UserError(
                f"The masks number their classes differently: {conflict}. Export them with one list of "
                "classes, or set data.mask_threshold=1 to make all objects one class."
            )
        if all(legend.has_certain_keys for legend in legends.values()):
            merged_legends.append({key: name for legend in legends.values() for key, name in legend.names.items()})
    return next(filter(None, merged_legends), {})


def read_legend(path: str) -> LegendFile:
    """Reads rows of a name with a value or a color, or one name per line."""
    lines = list(read_nonblank_lines(path, MAX_LEGEND_BYTES).values())
    if path.lower().endswith("labelmap.txt"):  # a spreadsheet quotes `cat:0,128,0::` as `"cat:0","128","0::"`
        lines = [_QUOTED_DELIMITER.sub(",", line[1:-1]) if line[0] == line[-1] == '"' else line for line in lines]
    lines = [line for line in lines if not line.startswith("#")]
    if path.lower().endswith(".yaml"):
        lines = [line[1:].strip() for line in lines if line.startswith("-")]
    rows = list(filter(None, map(_split_cells, lines)))
    if any(cell.lower().endswith(SUFFIXES) for row in rows for cell in row):  # a table of file names
        return LegendFile({}, False)
    pairs = list(filter(None, map(_parse_row, _sort_color_columns(rows))))
    first_value = _FIRST_VALUES.get(get_legend_key(lines[0])) if lines else None
    if first_value is not None or 2 * len(pairs) < len(rows):  # a name per line
        # Lists of object classes often omit the background, and do not tell whether they count from 0 or from 1.
        return LegendFile(dict(enumerate(map(normalize_label, lines), first_value or 0)), first_value is not None)
    names_by_key: dict[int, dict[str, None]] = defaultdict(dict)
    for key, name in pairs:
        names_by_key[key][normalize_label(name)] = None
    # CVAT allows two labels of one color.
    return LegendFile({key: " or ".join(names) for key, names in names_by_key.items()}, True)


def _split_cells(line: str) -> list[str]:
    """Returns the non-empty cells of `cat:0,128,0::`, `0 128 0 cat`, `cat,0,128,0` or `1, cat`."""
    line = line[:_MAX_LINE_LENGTH]
    if match := _SPACE_SEPARATED_ROW.fullmatch(line):
        *numbers, name = filter(None, match.groups())
        return [name, *numbers] if len(numbers) == 3 else [*numbers, *_split_delimited_cells(name)]
    return _split_delimited_cells(_SPACE_SEPARATED_COLOR.sub(r",\1,\2,\3", line))


def _split_delimited_cells(line: str) -> list[str]:
    cells = ((quoted.replace('""', '"') or unquoted).strip() for quoted, unquoted in _CELL.findall(line))
    return list(filter(None, cells))


def _sort_color_columns(rows: list[list[str]]) -> list[list[str]]:
    """If a header names the red, green and blue columns, returns the rows as a name and those three cells."""
    header = [_CHANNEL_INDICES.get(cell.lower()) for cell in rows[0]] if rows else []
    if not {0, 1, 2} <= set(header):
        return rows
    return [
        [next((cell for cell in row if not _NUMBER.fullmatch(cell)), row[0]), *(row[header.index(i)] for i in range(3))]
        for row in rows[1:]
        if len(row) == len(header)
    ]


def _parse_row(cells: list[str]) -> tuple[int, str] | None:
    """Returns the key and the name in `cells`, or None for a header. The name may be a number, as in `1, 7`."""
    numbers = [int(float(cell)) for cell in cells if _NUMBER.fullmatch(cell)]
    names = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    has_leading_id = len(numbers) > 3 and _NUMBER.fullmatch(cells[0])
    color = numbers[1:4] if has_leading_id else numbers[:3]
    if len(color) == 3 and all(0 <= channel < 256 for channel in color) and (names or has_leading_id):
        return int(pack_colors(color)), (names or cells)[0]
    return (numbers[0], (names or cells[1:])[0]) if numbers and (names or len(cells) == 2) else None
