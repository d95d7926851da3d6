"""Parses numbers with decimal commas, thousands separators, units and currency signs."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from cnf_jax.data.custom.names import normalize_label

MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")

_CURRENCY = r"(?:[A-Z]{0,2}\$|[€£¥₹₩]|USD|EUR|GBP|CHF|JPY)"
_UNIT = r"(?:[^\W\d_]|[%‰°$€£¥₹₩])(?:[^\d\s,;|]| (?=\D))*(?:(?<=m)[23])?"
_QUANTITY = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<currency>{_CURRENCY}) ?(?P<inner_sign>[-+]?))?"
    r"(?P<digits>[.,]?\d(?:[\d.,']| (?=\d))*)(?P<exponent>[eE][-+]?\d+)?"
    rf" ?(?P<unit>{_UNIT})?"
)
_DIGITS_BY_DECIMAL_SEPARATOR = {  # the second alternative for "." is the Indian grouping, as in 12,34,567
    ".": re.compile(r"(\d*|[1-9]\d?(,\d\d)+,\d{3}|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}
_ASCII_PUNCTUATION = str.maketrans("−–’", "--'")


class ParsedNumber(NamedTuple):
    values: dict[str, float]  # the value under each decimal separator for which the text is valid
    digits: str  # with their separators
    unit: str  # a unit, a percent sign or a currency; empty if there is none

    def get_value(self, decimal_separator: str | None) -> float | None:
        """Returns the value, or None if it depends on `decimal_separator` and that is None."""
        values = set(self.values.values())
        return values.pop() if len(values) == 1 else self.values.get(decimal_separator or "")


@functools.lru_cache(maxsize=65536)
def parse_number(text: str) -> ParsedNumber | None:
    """Parses a text such as `-1.5e3`, `1.234,5 kg`, `$1,200` or `45%`. Returns None if it is not a number."""
    # A leading apostrophe is how spreadsheets mark a cell as text.
    match = _QUANTITY.fullmatch(normalize_label(text).translate(_ASCII_PUNCTUATION).removeprefix("'"))
    if match is None or (match["sign"] and match["inner_sign"]):
        return None
    sign, digits, currency = match["sign"] or match["inner_sign"] or "", match["digits"], match["currency"] or ""
    values = {
        separator: float(sign + re.sub(rf"[^\d{separator}]", "", digits).replace(",", ".") + (match["exponent"] or ""))
        for separator, pattern in _DIGITS_BY_DECIMAL_SEPARATOR.items()
        if pattern.fullmatch(digits)
    }
    if currency in ("$", "£") and "," in digits and "." in values:  # $1,200 has a thousands separator
        values = {".": values["."]}
    return ParsedNumber(values, digits, currency + (match["unit"] or "")) if values else None


def infer_decimal_separator(numbers: Sequence[ParsedNumber], delimiter: str | None) -> str | None:
    """Returns the decimal separator for the ambiguous `numbers` of one column, or None if the evidence is inconclusive.

    `1,234` and `1.234` are ambiguous, whereas `1,5` and `1,234.5` are evidence. Without evidence, the separator must
    be the usual one for the table's `delimiter`.
    """
    ambiguous_numbers = [number for number in numbers if number.get_value(None) is None]
    evidence = [number for number in numbers if len(number.values) == 1]
    separators = {separator for number in evidence for separator in number.values}
    used_separators = {"," if "," in number.digits else "." for number in ambiguous_numbers}
    if separators == {","} and "." in used_separators and delimiter != ";":
        # One mistyped `1,5` must not turn every `1.234` into 1234.
        return "," if any("." in number.digits for number in evidence) else None
    if separators:
        return separators.pop() if len(separators) == 1 else None
    default_separator = "," if delimiter == ";" else "."
    may_be_integers = delimiter != "," and len(ambiguous_numbers) < len(numbers)  # such as 950 and 1,234
    return default_separator if used_separators == {default_separator} and not may_be_integers else None
