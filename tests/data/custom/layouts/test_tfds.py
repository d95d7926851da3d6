import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from cnf_jax.data.registry import load_dataset
from cnf_jax.errors import UserError
from tests.data.custom.helpers import create_masks, get_column_by_name, get_labels_by_name
from tests.data.files import create_random_bytes

LABELS = np.arange(12) % 3


@pytest.fixture
def tfds(monkeypatch):
    """Returns the `tensorflow_datasets` module, with its remote lookups disabled."""
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda self: None)
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "is_dataset_on_gcs", lambda name: False)
    return tfds


def test_tfds_labels_masks_and_values(tmp_path, tfds):
    images, masks = create_random_bytes(12, 24, 24, 3), create_masks(12)

    class LocalLeaves(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "image": tfds.features.Image(),
                "label": tfds.features.ClassLabel(names=["oak", "ash", "elm"]),
                "mask": tfds.features.Image(shape=(None, None, 1)),
                "area": np.float32,
                "center": tfds.features.Tensor(shape=(2,), dtype=np.float32),
            }
            info_options = {"supervised_keys": ("image", "label"), "disable_shuffling": True}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features), **info_options)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples(LABELS), "test": self._generate_examples([-1])}

        def _generate_examples(self, labels):
            for row, label in enumerate(labels):
                pixels = {"image": Image.fromarray(images[row]), "mask": Image.fromarray(masks[row])}
                yield row, {**pixels, "label": label, "area": row + 0.125, "center": np.float32([row, -row])}

    dataset = load_dataset("tfds:local_leaves", tmp_path)
    assert get_labels_by_name(dataset) == {f"train[{row}]": ("oak", "ash", "elm")[row % 3] for row in range(12)}
    assert dataset.class_names == ("oak", "ash", "elm")
    assert_array_equal(get_column_by_name(dataset, "input")["train[5]"], images[5])
    streamed = load_dataset("tfds:local_leaves", tmp_path, task="segmentation", memory_mib=0)
    assert_array_equal(get_column_by_name(streamed, "mask")["train[5]"], masks[5])
    for label_column, value_names, expected in (
        ("area", ("area",), 5.125),
        ("center", ("value_0", "value_1"), [5, -5]),
        ("center,area", ("value_0", "value_1", "value_2"), [5, -5, 5.125]),
    ):
        dataset = load_dataset("tfds:local_leaves", tmp_path, label_column=label_column)
        assert (dataset.value_names, get_column_by_name(dataset, "label")["train[5]"].tolist()) == (
            value_names,
            expected,
        )
    with pytest.raises(UserError, match="features of local_leaves: area, center"):
        load_dataset("tfds:local_leaves", tmp_path, task="regression")
    with pytest.raises(UserError, match="Did you mean 'local_leaves'"):
        load_dataset("tfds:local_leafs", tmp_path)


def test_float_feature_is_inferred_as_regression(tmp_path, tfds):
    images = create_random_bytes(8, 6, 6, 3)

    class LocalAreas(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "id": np.int64, "area": np.float32})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for row, pixels in enumerate(images):  # the areas alone would be read as two classes
                yield row, {"image": Image.fromarray(pixels), "id": row, "area": float(row % 2)}

    dataset = load_dataset("tfds:local_areas", tmp_path)
    assert (dataset.value_names, dataset.class_names, dataset.train["label"].dtype) == (("area",), (), np.float32)
    assert get_column_by_name(dataset, "label") == {f"train[{row}]": row % 2 for row in range(8)}
    assert "the task is regression" in " ".join(dataset.notes)
