import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.loading import load_custom_dataset, read_labeled_examples
from cnf_jax.data.registry import create_default_input_spec, load_dataset
from cnf_jax.errors import UserError
from tests.data.custom.helpers import assert_datasets_equal, get_column_by_name, load_custom, save_image, write_classes
from tests.data.files import create_random_bytes


def test_all_file_errors_are_reported_together(tmp_path):
    write_classes(tmp_path, {"a": 4, "b": 4})
    complete = save_image(tmp_path / "a/cut.jpg", create_random_bytes(40, 40, 3)).read_bytes()
    (tmp_path / "a/cut.jpg").write_bytes(complete[:-300])
    flipped = bytearray((tmp_path / "b/0.png").read_bytes())
    flipped[60] ^= 1
    (tmp_path / "b/0.png").write_bytes(flipped)
    (tmp_path / "b/empty.png").touch()
    (tmp_path / "b/page.tif").write_text("<html>")
    (tmp_path / "b/link.png").symlink_to("nowhere")
    (tmp_path / "empty_class").mkdir()
    with pytest.raises(UserError, match="6 problems") as exception_info:
        load_custom(tmp_path)
    for name in ("cut.jpg", "0.png", "empty.png", "page.tif", "link.png", "empty_class is empty"):
        assert name in str(exception_info.value)
    assert len(get_column_by_name(load_custom(tmp_path, skip_bad_files=True), "label")) == 7


def test_evaluation_matches_class_names(tmp_path):
    write_classes(tmp_path, {"train/cat": 2, "test/Dog": 2}, shape=(12, 12))
    input_spec = create_default_input_spec((6, 6, 3), np.uint8)
    examples = read_labeled_examples(tmp_path, input_spec, "classification", ("ant", "cat", "dog"))
    assert (examples["input"].shape, examples["label"].tolist()) == ((2, 6, 6, 3), [2, 2])
    with pytest.raises(UserError, match="has no class Dog"):
        read_labeled_examples(tmp_path, input_spec, "classification", ("ant", "cat"))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("custom", {"fold": 5}, "data.fold must be"),
        ("custom", {"test_share": 0.9}, "below 1"),
        ("custom", {"sise": 3}, "Did you mean 'size'"),
        ("custom", {"task": "segmentation"}, "matches no layout for data.task=segmentation"),
        ("custom", {"groups": "("}, "nor a regular expression"),
        ("custom", {"groups": "patient"}, "does not match a/0.png"),
        ("custom", {"size": (4, 4, 4)}, "2 side"),
        ("mnist", {"fold": 1}, "data.fold is for data.name=custom"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, name, options, message):
    write_classes(tmp_path, {"a": 3, "b": 3})
    with pytest.raises(UserError, match=message):
        load_dataset(name, tmp_path, **options)


def test_task_is_validated_on_loading_not_by_the_config(tmp_path):
    config = CustomDataConfig(task="regresion")
    with pytest.raises(UserError, match="Did you mean 'regression'"):
        load_custom_dataset(tmp_path, config)


def test_adapted_config_replaces_the_original_before_decoding(tmp_path):
    images = write_classes(tmp_path, {"a": 4, "b": 4})
    previews = []

    def adapt_config(preview):
        previews.append(preview)
        return CustomDataConfig(size=4)

    dataset = load_custom_dataset(tmp_path, CustomDataConfig(), adapt_config)
    assert_datasets_equal(load_custom(tmp_path, size=4), dataset)
    (preview,) = previews
    assert (preview.task_name, preview.output_names) == ("classification", ("a", "b"))
    assert_array_equal(preview.read_samples(2), [images["a/0.png"], images["b/0.png"]])
    assert len(preview.read_samples(100)) == 8
    (tmp_path / "b/0.png").unlink()
    assert_array_equal(preview.read_samples(2), [images["a/0.png"], images["b/1.png"]])
