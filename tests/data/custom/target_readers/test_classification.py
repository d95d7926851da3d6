import numpy as np
import pytest

from cnf_jax.data.custom.target_readers.classification import match_class_names
from cnf_jax.errors import UserError
from tests.data.custom.helpers import get_labels_by_name, load_custom, write_classes, write_table
from tests.data.files import create_random_bytes


@pytest.mark.parametrize(
    "classes",
    [("Na", "NA", "null", "None"), ("CO", "Co", "TiN", "Tin"), ("x²", "x2", "x₂"), ("Maße", "Masse"), ("mM", "mm")],
)
def test_distinct_labels_are_distinct_classes(tmp_path, classes):
    expected = write_table(tmp_path, classes * 3)
    assert get_labels_by_name(load_custom(tmp_path)) == expected


def test_case_sensitive_symbols_are_distinct(tmp_path):
    write_classes(tmp_path, {"CO": 3, "Co": 3})
    assert load_custom(tmp_path).class_names == ("CO", "Co")
    assert match_class_names(["Co", "FE"], ("CO", "Co", "Fe")) == {"Co": "Co", "FE": "Fe"}
    with pytest.raises(UserError, match="has no class CO"):
        match_class_names(["CO", "Co"], ("Co", "Fe"))


def test_letter_case_is_ignored_unless_both_spellings_are_frequent(tmp_path):
    write_table(tmp_path / "typed", ["No", "No", "NO", "no", "Yes", "Yes", "yes", "ＹＥＳ"])
    assert load_custom(tmp_path / "typed").class_names == ("No", "Yes")
    write_table(tmp_path / "deliberate", ["Polish", "polish", "wax"] * 5)
    with pytest.raises(UserError, match="both Polish and polish"):
        load_custom(tmp_path / "deliberate")


def test_single_letters_in_both_cases_are_rejected(tmp_path):
    np.savez(tmp_path / "letters.npz", x=create_random_bytes(12, 8, 8), y=list("Aab") * 4)
    with pytest.raises(UserError, match="both A and a"):
        load_custom(tmp_path)
