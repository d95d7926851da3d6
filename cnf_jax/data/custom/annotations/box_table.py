"""Parses CSV files with one box per row, in pixels."""

import re
from collections import defaultdict
from collections.abc import Iterable

from cnf_jax.data.custom.annotations.files import read_excerpt, select_sample
from cnf_jax.data.custom.annotations.geometry import parse_box
from cnf_jax.data.custom.annotations.records import AnnotatedImage, AnnotatedObject, AnnotationSet, parse_declared_size
from cnf_jax.data.custom.layouts.base import DataSource
from cnf_jax.data.custom.names import format_name_list, parse_split_name
from cnf_jax.data.custom.number_parsing import parse_number
from cnf_jax.data.custom.table_columns import LABEL_COLUMNS
from cnf_jax.data.custom.tables import FileLookup, TableRow, read_table
from cnf_jax.errors import UserError

_CORNER_COLUMNS = (("xmin", "ymin", "xmax", "ymax"), ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom"))
_EXTENT_COLUMNS = (("bboxx", "bboxy", "bboxwidth", "bboxheight"), ("xmin", "ymin", "w", "h"))  # the top left and size
_LABEL_COLUMNS = (*(name.replace("_", "") for name in LABEL_COLUMNS), "labelname", "categoryname", "name", "classid")
_DEFAULT_CLASS_NAME = "object"  # for a table without a label column


def find_files(source: DataSource) -> list[str]:
    names = [str(source.config.labels)] if source.config.labels in source.table_names else source.table_names
    excerpts = {name: read_excerpt(source.file_index.get_path(name))[:2048] for name in select_sample(names)}
    cells = {name: re.split(r"[,;\t|\r\n]", excerpt.decode("ascii", "ignore")) for name, excerpt in excerpts.items()}
    return [name for name in cells if _find_box_columns(map(_simplify_title, cells[name]))]


def _simplify_title(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _find_box_columns(titles: Iterable[str]) -> tuple[str, ...] | None:
    return next(filter(set(titles).issuperset, (*_CORNER_COLUMNS, *_EXTENT_COLUMNS)), None)


def parse_files(source: DataSource, names: list[str], annotations: AnnotationSet) -> None:
    lookup, file_index = FileLookup(source.media_files), source.file_index
    for name in names:
        path, rows_by_image = file_index.get_path(name), defaultdict(list)
        annotations.file_names.append(name)
        if not (rows := read_table(file_index.root, name, lookup, source.config.file_column)):
            annotations.errors.append(f"None of the images that {path} annotates exists.")
        for row in rows:
            if len(row.files) == 1:
                rows_by_image[row.files[0]].append(row)
            else:
                cause = f"could be {format_name_list(file.name for file in row.files)}" if row.files else "is missing"
                annotations.errors.append(f"{row.location} annotates the image {row.file_cell}, which {cause}.")
        simple_titles = {title: _simplify_title(title) for title in rows[0].cells} if rows else {}
        for file, image_rows in rows_by_image.items():
            with annotations.collect_errors(image_rows[0].location):
                records = [{simple_titles[title]: cell for title, cell in row.cells.items()} for row in image_rows]
                parsed = [_parse_row(*pair, source, annotations) for pair in zip(image_rows, records, strict=True)]
                cells, objects = records[0], tuple(item for item in parsed if item)
                size = parse_declared_size(*(cells.get(f"image{key}", cells.get(key)) for key in ("height", "width")))
                split = parse_split_name(cells.get("split", "")) or image_rows[0].table.split or file.split
                image_path = file_index.get_path(file.name)
                annotations.images.append(AnnotatedImage(file.name, image_path, split, objects, path, size))
    annotations.category_ids = dict(sorted(annotations.category_ids.items()))
    coordinates = [value for image in annotations.images for item in image.objects for value in item.box]
    if coordinates and max(coordinates) <= 1:  # fractions of the image size, as in Open Images
        annotations.images = [image._replace(is_normalized=True) for image in annotations.images]


def _parse_row(
    row: TableRow, cells: dict[str, str], source: DataSource, annotations: AnnotationSet
) -> AnnotatedObject | None:
    """Returns None for a row without coordinates, which lists an image without objects."""
    if (columns := _find_box_columns(cells)) is None:
        raise UserError(f"The header of {row.table.name} lacks the columns x_min, y_min, x_max and y_max.")
    if not any(cells[column] for column in columns):
        return None
    first_x, first_y, second_x, second_y = (_parse_coordinate(cells[column], row) for column in columns)
    if columns in _EXTENT_COLUMNS:
        second_x, second_y = first_x + second_x, first_y + second_y
    label_columns = [_simplify_title(name) for name in source.config.parse_label_columns(row.cells)]
    label_columns += [column for column in _LABEL_COLUMNS if column in cells]
    class_name = annotations.register_class(cells[label_columns[0]] if label_columns else _DEFAULT_CLASS_NAME)
    return AnnotatedObject(class_name, None, parse_box((first_x, first_y, second_x, second_y)))


def _parse_coordinate(cell: str, row: TableRow) -> float:
    number = parse_number(cell)
    value = number.get_value("," if row.table.delimiter == ";" and "," in cell else ".") if number else None
    if value is None or (number and number.unit not in ("", "px")):
        raise UserError(f"{row.location} has the coordinate {cell!r}; expected a number of pixels.")
    return value
