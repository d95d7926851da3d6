import pytest

from cnf_jax.data.custom.number_parsing import infer_decimal_separator, parse_number


@pytest.mark.parametrize(
    ("cells", "delimiter", "expected"),
    [
        (["-1.5e3", "+.5", "7.", "−2", "1,5E-01"], ",", [-1500, 0.5, 7, -2, 0.15]),
        (["1 234,5", "1'234.5", "12,34,567", "1.234.567"], ";", [1234.5, 1234.5, 1234567, 1234567]),
        (["-$1,200", "$-3", "45 %", "3.5 kg/m2", "20°C"], ",", [-1200, -3, 45, 3.5, 20]),
        (["1.234", "2"], ",", [1.234, 2]),
        (["1,234", "2,500"], ";", [1.234, 2.5]),
        (["1,234", "2.5"], ",", [1234, 2.5]),
        (["1.234", "2,5"], ";", [1234, 2.5]),
        (["1,234", "0,125"], ",", [1.234, 0.125]),
        (["1,234", "950"], ",", [None, 950]),
        (["1.234", "950"], ";", [None, 950]),
        (["1.234", "2,5"], ",", [None, 2.5]),
        (["1,234", "2,5", "3.5"], ";", [None, 2.5, 3.5]),
    ],
)
def test_decimal_separator_is_inferred_per_column(cells, delimiter, expected):
    numbers = list(map(parse_number, cells))
    separator = infer_decimal_separator(numbers, delimiter)
    assert [number.get_value(separator) for number in numbers] == expected


@pytest.mark.parametrize("text", ["", "inf", "<5", "12-15", "1/2", "1.2.3", "1 2", "1h30", "2024-01-02", "#DIV/0!"])
def test_non_numbers_are_rejected(text):
    assert parse_number(text) is None
