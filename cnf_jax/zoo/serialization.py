"""The model file: safetensors with a JSON header that describes the model. Loading it executes no stored code."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cnf_jax.data.dataset import TargetSpec
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.preprocessing import Preprocessing
from cnf_jax.errors import UserError
from cnf_jax.fabric.naming import to_named
from cnf_jax.inference.model_spec import ModelSpec
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.zoo.input_specs import create_base_input_spec, migrate_input_spec
from cnf_jax.zoo.model_sources import MODEL_FILE, resolve_model_file
from cnf_jax.zoo.timm import RESNET18_HUB_ID, TIMM_ARRAY_NAMES, load_timm_model, load_timm_resnet18

_FORMAT_VERSIONS = (1, 2, 3, 4, 5)
_IMPLIED_TASKS = {"label": "classification", "mask": "segmentation"}
_REMOVED_LOWERINGS = ("separate", "merged", "shifts")  # stored models may name them; they compute the same function
_SOURCE_COPY_FILE = "init_from.safetensors"  # a workdir's copy of the model that is fine-tuned
_JSON_OFFSET = 8  # the byte at which the JSON of a safetensors file starts
_SOURCE_ADVICE = f"Pass a workdir of cnf-jax train, its {MODEL_FILE}, or a name from cnf-jax list."


def load(source: str | os.PathLike[str]) -> TrainedModel:
    """Loads a trained model.

    Args:
        source: A workdir or a model file, local or in a bucket; a name from `cnf_jax.list_pretrained`; a Hugging Face
            name, `hf://USER/REPOSITORY`; or one of timm's encoders, such as `timm/efficientnet_b0.ra_in1k`. The
            workdir of an unfinished run gives the weights of its last checkpoint.

    Returns:
        The model with its weights, its preprocessing and its targets.

    Raises:
        UserError: If `source` does not exist, is damaged, or names a component that is not registered.

    Examples:
        >>> import cnf_jax
        >>> trained = cnf_jax.load("mnist_sparse")
        >>> trained.model_name, len(trained.class_names)
        ('fabric', 10)
    """
    if str(source) == RESNET18_HUB_ID and not (Path(source) / MODEL_FILE).is_file():
        return load_timm_resnet18()
    with resolve_model_file(source) as path:
        try:
            return _read_model(path, is_source_copy=str(source).endswith(_SOURCE_COPY_FILE))
        except UserError as error:
            raise UserError(f"Cannot load {source}. {error}") from error
        except (safetensors.SafetensorError, OSError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{source} is damaged ({error}). Copy or train it again.") from error


def serialize_model(trained: TrainedModel, kernel_dtype: str = "float32") -> bytes:
    """Returns the contents of the model file, with a checksum.

    It has format 3, or 4 if it must list its targets, or 5 for volumes, which older versions would not resample.
    """
    arrays, header = _collect_arrays(trained, kernel_dtype), _create_base_header(trained)
    version = 5 if trained.file_intake.volume else 4 if "targets" in header else 3
    header |= {"format_version": version, "input_spec": trained.file_intake.to_json()}
    return _encode_file(header | {"sha256": _compute_checksum(header, arrays)}, arrays)


def compute_model_digest(trained: TrainedModel) -> str:
    """Returns the model's id in `pruning.json`: the SHA-256 of its file in format 1 or 2, so that older runs resume."""
    return hashlib.sha256(_encode_file(_create_base_header(trained), _collect_arrays(trained, "float32"))).hexdigest()


def _create_base_header(trained: TrainedModel) -> dict[str, Any]:
    """Returns the header of format 1, or of format 2 if needed. `compute_model_digest` depends on the key order."""
    dataset_input_spec = trained.dataset_input_spec and trained.dataset_input_spec.to_json()
    format_2_fields = {"format_version": 2, "intake": dataset_input_spec, "tiled": trained.is_tiled}
    has_implied_targets = trained.targets == _derive_targets(trained.classes)
    return {
        **(format_2_fields if dataset_input_spec or trained.is_tiled else {"format_version": 1}),
        "model": trained.model_name,
        "options": trained.options,
        "preprocessing": trained.preprocessing.to_json(),
        "classes": trained.classes,
        **({} if has_implied_targets else {"targets": [target.to_json() for target in trained.targets]}),
        "config": trained.config,
        **({"card": trained.card} if trained.card else {}),
    }


def _collect_arrays(trained: TrainedModel, kernel_dtype: str) -> dict[str, np.ndarray]:
    # safetensors writes an array's buffer and ignores its strides, so each array must be C-contiguous.
    return {
        name: array.astype(kernel_dtype if name.endswith("/kernel") else array.dtype, order="C")
        for name, array in to_named(trained.variables).items()
    }


def _encode_file(header: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    return safetensors.numpy.save(arrays, metadata={"cnf_jax": json.dumps(header)})


def _compute_checksum(header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _read_model(path: Path, is_source_copy: bool) -> TrainedModel:
    with path.open("rb") as stream:
        prefix = stream.read(_JSON_OFFSET + 1)
    if any(prefix) and not prefix.endswith(b"{"):  # an empty or zeroed file is reported as damaged instead
        raise UserError(f"It is not a safetensors file. {_SOURCE_ADVICE}")
    with safetensors.safe_open(path, "numpy") as file:
        array_names = file.keys()
        if "cnf_jax" not in (file.metadata() or {}):
            if TIMM_ARRAY_NAMES.intersection(array_names):
                return load_timm_model(path)
            raise UserError(f"It contains another library's weights. {_SOURCE_ADVICE}")
        header = json.loads(file.metadata()["cnf_jax"])
        if (version := header["format_version"]) not in _FORMAT_VERSIONS:
            max_version = _FORMAT_VERSIONS[-1]
            raise UserError(f"It has format {version!r}, and this cnf_jax reads up to {max_version}. Upgrade cnf_jax.")
        arrays = {name: file.get_tensor(name) for name in array_names}
    has_checksum = version >= 3 or "sha256" in header
    if has_checksum and header.pop("sha256") != _compute_checksum(header, arrays):
        raise ValueError("its contents do not match its checksum")
    return TrainedModel.from_named(_parse_header(header, is_source_copy), arrays)


def _derive_targets(classes: Mapping[str, Sequence[str]]) -> tuple[TargetSpec, ...]:
    """Returns the targets that `classes` implies in formats 1 to 3."""
    return tuple(TargetSpec(name, _IMPLIED_TASKS.get(name, ""), tuple(names)) for name, names in classes.items())


def _parse_header(header: dict[str, Any], is_source_copy: bool) -> ModelSpec:
    options, config = header["options"], header["config"]
    for section in (options, config.get("model", {})):
        if section.get("lowering") in _REMOVED_LOWERINGS:
            section["lowering"] = "auto"
    preprocessing = Preprocessing.from_json(header["preprocessing"])
    targets = tuple(map(TargetSpec.from_json, header.get("targets", ()))) or _derive_targets(header["classes"])
    dataset_input_spec = InputSpec.from_json(header["intake"]) if header.get("intake") else None
    if has_input_spec := header["format_version"] >= 3:
        input_spec = InputSpec.from_json(header["input_spec"])
    else:
        data_name = config.get("data", {}).get("name")
        input_spec = dataset_input_spec or create_base_input_spec(preprocessing, targets, data_name)
    model_spec = ModelSpec(
        header["model"],
        {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()},
        preprocessing,
        targets,
        file_intake=input_spec,
        config=config,
        dataset_input_spec=dataset_input_spec,
        is_tiled=bool(header.get("tiled")),
        card=dict(header.get("card", {})),
    )
    _ = model_spec.tasks  # raises `UserError` for a task that is not registered
    if has_input_spec:
        return model_spec
    input_spec = migrate_input_spec(model_spec)
    if is_source_copy:  # the run that it belongs to must resume on data without digit normalization
        input_spec = dataclasses.replace(input_spec, normalize_digits=False)
    return dataclasses.replace(model_spec, file_intake=input_spec)
