"""Export of a trained model and its metadata as one ONNX or StableHLO file, which runs without cnf_jax."""

import os
import pkgutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from cnf_jax.data.conversion import MAX_STRETCH
from cnf_jax.data.formats.voxel_grid import AXIS_CODES
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.errors import UserError
from cnf_jax.exporters.ir import Program, trace_program
from cnf_jax.exporters.ir_passes import simplify_program
from cnf_jax.exporters.limits import check_export_limits
from cnf_jax.inference.tiling import list_tile_starts
from cnf_jax.inference.trained_model import TrainedModel
from cnf_jax.models.tracing import clone_with_reference_lowering
from cnf_jax.runtime import filesystem
from cnf_jax.tasks import tiled_detection
from cnf_jax.tasks.detection import Detection
from cnf_jax.tasks.multilabel import Multilabel
from cnf_jax.zoo.serialization import load

SCRIPT_PATH = Path(__file__).with_name("predict_onnx.py")
_WRITER_MODULES = {".onnx": "onnx_writer", ".stablehlo": "stablehlo_writer"}  # imported on demand


def export(model: TrainedModel | str | os.PathLike[str], output: str | os.PathLike[str]) -> Path:
    """Exports a model as one file that maps a batch of raw examples to what `predict` returns.

    The batch size is dynamic. The examples have the training size, and values as the data set stores them. For
    a model of NIfTI or DICOM data, they are the results of `file_intake.read`.

    Args:
        model: The result of `cnf_jax.load`, or any source that it accepts.
        output: A local path that ends in .onnx or .stablehlo, which selects the format.

    Returns:
        The path of the written file.

    Raises:
        UserError: If `output` is a stored model or another program's ONNX file, or if the model exceeds the size
            limit or uses an operation that the format does not support.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.export("runs/quickstart", "model.onnx").name
        'model.onnx'
    """
    path = _validate_output_path(output)
    trained = model if isinstance(model, TrainedModel) else load(model)
    check_export_limits(trained)
    serialize = pkgutil.resolve_name(f"{__package__}.{_WRITER_MODULES[path.suffix.lower()]}:serialize")
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = serialize(_trace_model(trained), np.dtype(trained.preprocessing.raw_dtype), create_metadata(trained))
    filesystem.write_atomically(path, contents)
    return path


def list_script_files(trained: TrainedModel, script_path: Path) -> dict[Path, bytes]:
    """Returns the content of the prediction script, and of the module beside it that a detector needs, by path."""
    if trained.file_intake.volume:
        raise UserError(
            "The script does not read or resample NIfTI and DICOM files. Omit --script, and prepare the inputs as "
            "docs/export.md describes, or use cnf-jax predict."
        )
    files = {script_path: SCRIPT_PATH.read_bytes()}
    if trained.is_detector:
        module_path = Path(tiled_detection.__file__)
        if script_path.name == module_path.name:
            raise UserError(f"The script imports a module named {module_path.name}. Choose another --script.")
        files[script_path.with_name(module_path.name)] = module_path.read_bytes()
    return files


def create_metadata(trained: TrainedModel) -> dict[str, Any]:
    """Returns the JSON metadata of an export. The graph applies `normalization`; its caller must apply `resizing`."""
    metadata: dict[str, Any] = {
        "model": trained.model_name,
        "class_names": trained.class_names,
        "normalization": trained.preprocessing.to_json(),
        "resizing": _describe_resizing(trained),
    }
    if isinstance(trained.main_task, Multilabel):
        metadata["thresholds"] = trained.main_task.thresholds
    if task := trained.mask_task:
        names = task.spec.output_names
        pixels, palette = (trained.file_intake.masks or MaskEncoding()).encode_mask(np.arange(len(names)))
        colors = None if palette is None else palette.tolist()
        metadata["mask"] = {"class_names": names, "values": pixels.tolist(), "palette": colors}
    return metadata


def _describe_resizing(trained: TrainedModel) -> dict[str, Any]:
    spec, tile_size = trained.file_intake, trained.preprocessing.raw_shape[:-1]
    resizing: dict[str, Any] = {"kind": spec.kind, "size": spec.size}
    if spec.kind == "audio":
        resizing["sample_rate"] = spec.sample_rate
    elif spec.volume:
        resizing |= {"kind": "volume", "axes": AXIS_CODES, **spec.volume.to_json()}
        resizing |= {"shrink": "box", "enlarge": "bilinear"}
    else:
        resizing |= {"white": spec.white_level, "value_range": spec.value_range and spec.value_range.to_json()}
        resizing |= {"max_stretch": None if spec.masks else MAX_STRETCH, "shrink": "box", "enlarge": "bilinear"}
        resizing["keep_background"] = spec.keep_background
        resizing |= {"normalize_digits": spec.normalize_digits, "transpose": spec.transpose_files}
    if isinstance(task := trained.main_task, Detection):
        resizing["scale_rule"] = task.scale_rule
    if trained.is_per_pixel:
        resizing["tile_steps"] = [list_tile_starts(3 * length, length)[1] for length in tile_size]
    return resizing


def _trace_model(trained: TrainedModel) -> Program:
    """Traces a batch of one example, so that a model may call `len(x)`. Each writer makes the batch size dynamic."""
    model = clone_with_reference_lowering(trained.create_model_in_dtype(jnp.float32))

    def predict(variables: Any, raw: jax.Array) -> dict[str, jax.Array]:
        predictions = trained.decode_outputs(model.apply(variables, trained.preprocessing(raw), train=False))
        return {f"{name}_{trained.tasks[name].prediction_name}": each for name, each in predictions.items()}

    with jax.default_matmul_precision("highest"):
        return simplify_program(trace_program(predict, trained.variables, (1, *trained.preprocessing.raw_shape)))


def _validate_output_path(output: str | os.PathLike[str]) -> Path:
    """Returns `output` as a path, or raises `UserError` if an export must not be written to it."""
    if "://" in os.fspath(output):
        raise UserError(f"The output must be a local path, not {output}. Export to a local file, and then copy it.")
    path = filesystem.as_path(output)
    if path.is_dir() or path.suffix.lower() not in _WRITER_MODULES:
        raise UserError(f"The output must be a file that ends in .onnx or .stablehlo, as in model.onnx, not {path}.")
    if path.is_file() and _is_foreign_onnx(path):
        raise UserError(f"{path} is an ONNX model that cnf_jax did not write. Move it, or choose another output.")
    try:
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError):
        return path
    raise UserError(f"{path} is a stored model, which an export must not overwrite. Choose another output.")


def _is_foreign_onnx(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        return False
    return bool(model.graph.node) and model.producer_name != "cnf_jax"
