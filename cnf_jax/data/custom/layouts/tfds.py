"""The layout of a TFDS data set with an image or audio feature, and a class, mask or numeric feature."""

from typing import Any

import numpy as np

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.layouts.base import ALL_TASKS, DataSource, Layout, Match
from cnf_jax.data.custom.manifest import ArrayRow, Entry, Manifest
from cnf_jax.data.custom.names import SPLIT_WORDS, format_name_list
from cnf_jax.errors import UserError, create_unknown_name_error

_MASK_WORDS = ("mask", "segmentation", "annotation", "label")


def _match_source(source: DataSource) -> Match | None:
    return None if source.tfds_name is None else Match(source.tfds_name, f"data.name=tfds:{source.tfds_name}")


def _build_manifest(source: DataSource) -> Manifest:
    import tensorflow_datasets as tfds

    from cnf_jax.data.builders import suppress_tfds_logs

    name = str(source.tfds_name)
    with suppress_tfds_logs():
        try:
            if tfds.core.naming.parse_builder_name_kwargs(name)[0].namespace:
                cause = f"{name!r} is a community data set, whose code TFDS would download and run."
                raise UserError(f"{cause} Import its builder instead.")
            builder = tfds.builder(name, data_dir=source.file_index.root)
            if builder.info.features is not None:  # reports invalid keys before a long download
                _select_features(name, builder.info, source.config)
            if not builder.is_prepared():
                builder.download_and_prepare(file_format="array_record")
            return _list_records(name, builder, source.config)
        except (UserError, MemoryError):
            raise
        except tfds.core.registered.DatasetNotFoundError as error:
            known_names = tfds.list_builders(with_community_datasets=False)
            raise create_unknown_name_error("TFDS data set", name, known_names) from error
        except ImportError as error:
            requirement = f"{error.name}. Install it."
            if error.name in (None, "tensorflow"):
                requirement = "TensorFlow. Run: pip install 'cnf_jax[tensorflow]'"
            raise UserError(f"The TFDS data set {name!r} requires {requirement}") from error
        except Exception as error:  # a builder may raise any exception
            raise UserError(f"TFDS cannot load {name!r}: {str(error).strip()[:600]}") from error


def _select_features(name: str, info: Any, config: CustomDataConfig) -> tuple[str, tuple[str, ...], str | None]:
    """Returns the input key, the target keys, and the task, or None for a scalar that may be a class or a number."""
    import tensorflow_datasets as tfds

    features = dict(info.features.items())
    tensor_types = tfds.features.Image | tfds.features.Audio | tfds.features.Tensor
    supervised_keys = info.supervised_keys if isinstance(info.supervised_keys, tuple) else ()
    tensor_keys = [key for key in features if isinstance(features[key], tensor_types)]
    array_keys = [key for key in tensor_keys if features[key].shape]
    mask_keys = [key for key in array_keys if any(word in key for word in _MASK_WORDS)]
    label_keys = [key for key in features if isinstance(features[key], tfds.features.ClassLabel)]
    value_keys = [key for key in tensor_keys if _is_numeric_vector(features[key], "iuf") and key not in label_keys]
    float_keys = [key for key in value_keys if _is_numeric_vector(features[key], "f")]

    def select_keys(option: str, requested_keys: tuple[str, ...], candidates: list[str]) -> tuple[str, ...]:
        for key in requested_keys:
            if key not in features:
                raise create_unknown_name_error(f"feature of {name}", key, features)
        candidates = [key for key in candidates if key in supervised_keys] or candidates
        if not requested_keys and len(candidates) != 1:
            feature_list = format_name_list(candidates or features, 20)
            raise UserError(f"Set data.{option} to one of the features of {name}: {feature_list}.")
        return requested_keys or tuple(candidates)

    known_inputs = (config.file_column, *supervised_keys[:1])
    target_candidates = {
        None: label_keys + mask_keys or [key for key in float_keys if key not in known_inputs],
        "classification": label_keys,
        "segmentation": mask_keys,
        "regression": [key for key in value_keys if key not in known_inputs],
    }[config.task]
    target_keys = select_keys("label_column", config.parse_label_columns(features), target_candidates)
    input_candidates = [key for key in array_keys if key not in (*mask_keys, *target_keys)]
    (input_key,) = select_keys("file_column", (config.file_column,) if config.file_column else (), input_candidates)

    shape = features[target_keys[0]].shape
    is_mask_shape = shape and shape == features[input_key].shape[:1] and len(features[input_key].shape) <= 2
    has_float_target = target_keys[0] in float_keys and not is_mask_shape and (shape or config.label_column is None)
    if config.task == "regression" or len(target_keys) > 1 or (config.task is None and has_float_target):
        if invalid_keys := [key for key in target_keys if key not in value_keys]:
            raise UserError(
                f"The feature {invalid_keys[0]} of {name} is not a number or a fixed-length vector. For regression, "
                f"set data.label_column to one of: {format_name_list(value_keys, 20) or 'none'}."
            )
        return input_key, target_keys, "regression"
    return input_key, target_keys, "segmentation" if shape else config.task and "classification"


def _is_numeric_vector(feature: Any, dtype_kinds: str) -> bool:
    """Returns whether `feature` is a scalar or a fixed-length vector whose dtype kind is in `dtype_kinds`."""
    return len(feature.shape) <= 1 and None not in feature.shape and np.dtype(feature.np_dtype).kind in dtype_kinds


def _list_records(dataset_name: str, builder: Any, config: CustomDataConfig) -> Manifest:
    input_key, target_keys, task_name = _select_features(dataset_name, builder.info, config)
    records_by_split, features = builder.as_data_source(), builder.info.features
    target_key, has_masks = target_keys[0], task_name == "segmentation"
    class_names = () if has_masks else tuple(getattr(features[target_key], "names", None) or ())
    sample_rate = getattr(features[input_key], "sample_rate", None)
    manifest = Manifest(
        [],
        task_name,
        class_names=class_names,
        value_names=() if any(features[key].shape for key in target_keys) else target_keys,
        label_column=None if class_names else target_key if config.label_column else "",
        delimiter=",",
        is_array_backed=True,
    )
    splits = [split for split in records_by_split if split in SPLIT_WORDS] or list(records_by_split)
    manifest.note_skipped([split for split in records_by_split if split not in splits], "other split(s)")
    unlabeled_names = []
    for split in splits:
        records = records_by_split[split]
        for index in range(len(records)):
            name = f"{split}[{index}]"
            record = records[index] if not has_masks or config.groups in features else {}
            group = str(record[config.groups]) if config.groups in record else None
            input_row = ArrayRow(records, index, name, input_key, sample_rate)
            entry = Entry(name, input_row, split=SPLIT_WORDS.get(split), group=group, location=name)
            if has_masks:
                manifest.entries.append(entry._replace(mask=ArrayRow(records, index, name, target_key)))
            elif task_name == "regression":
                values = np.hstack([record[key] for key in target_keys])
                manifest.entries.append(entry._replace(values=tuple(values.tolist())))
            elif class_names and record[target_key] < 0:  # TFDS marks the withheld labels of a test set with -1
                unlabeled_names.append(name)
            else:
                label = class_names[record[target_key]] if class_names else str(record[target_key])
                manifest.entries.append(entry._replace(label=label))
    manifest.note_skipped(unlabeled_names, "example(s) without a label")
    return manifest


LAYOUT = Layout("a TFDS data set, with data.name=tfds:NAME", ALL_TASKS, _match_source, _build_manifest)
