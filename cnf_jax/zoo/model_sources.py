"""Resolution of a model source to a local file: a path, a pretrained name, a bucket URL or a Hugging Face name."""

import contextlib
import difflib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cnf_jax.errors import UserError
from cnf_jax.models.encoder_architectures import ARCHITECTURES
from cnf_jax.runtime import filesystem
from cnf_jax.runtime.filesystem import Location

MODEL_FILE, CONFIG_FILE = "model.safetensors", "config.json"
LATEST_MODEL_FILE = "unfinished.safetensors"  # the model at the latest checkpoint, until the run finishes
PRETRAINED_DIRECTORY = Path(__file__).with_name("pretrained")

HUB_PREFIX = "hf://"
_TIMM_PREFIX = "timm/"
_HUB_NAME_PATTERN = re.compile(r"(?P<repository>\w[\w-]*/\w[\w.-]*)(/(?P<file>.+\.safetensors)|/)?", re.ASCII)


@contextlib.contextmanager
def resolve_model_file(source: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a local path to the model file of `source`. Only `hf://` and `timm/` names contact Hugging Face."""
    if os.fspath(source).startswith(HUB_PREFIX):
        yield _download_from_hub(os.fspath(source))
        return
    location = filesystem.as_location(source)
    with filesystem.wrap_storage_errors(f"Cannot read {location}"):
        file = _find_model_file(location) or _resolve_model_name(source, location)
    if not filesystem.is_in_bucket(file):
        yield Path(file)
        return
    with tempfile.TemporaryDirectory(prefix="cnf_jax_") as directory:
        with filesystem.wrap_storage_errors(f"Cannot fetch {file}"):
            filesystem.copy_path(file, Path(directory, file.name))
        yield Path(directory, file.name)


def list_pretrained() -> list[str]:
    """Lists the pretrained models that are included in the package.

    Returns:
        Their names in alphabetical order. Each is a valid argument of `cnf_jax.load`.

    Examples:
        >>> import cnf_jax
        >>> "mnist_dense" in cnf_jax.list_pretrained()
        True
    """
    return sorted(path.stem for path in PRETRAINED_DIRECTORY.glob("*.safetensors"))


def require_timm_architecture(architecture: str, prefix: str = "") -> None:
    if architecture not in ARCHITECTURES:
        raise UserError(
            f"{prefix}timm's architecture {architecture!r} is not supported. Use one of {', '.join(ARCHITECTURES)}."
        )


def _find_model_file(location: Location) -> Location | None:
    if not location.is_dir():
        return location if location.exists() else None
    if (location / MODEL_FILE).exists():
        return location / MODEL_FILE
    if (location / LATEST_MODEL_FILE).exists():
        print(f"The run in {location} is unfinished. Loading the weights of its last checkpoint.", file=sys.stderr)
        return location / LATEST_MODEL_FILE
    return None


def _resolve_model_name(source: str | os.PathLike[str], location: Location) -> Path:
    name, pretrained = os.fspath(source), list_pretrained()
    if name in pretrained and not (location / CONFIG_FILE).exists():  # a local run of that name takes precedence
        return PRETRAINED_DIRECTORY / f"{name}.safetensors"
    if location.is_dir():
        raise UserError(
            f"{location} contains no {MODEL_FILE}. If it is a run's workdir, wait for its next checkpoint, "
            "or resume the run with the same command."
        )
    if isinstance(source, str) and source.startswith(_TIMM_PREFIX):
        return _download_timm_model(source)
    matches = difflib.get_close_matches(name.lower(), pretrained, n=1)
    hint = f" Did you mean {matches[0]!r}?" if matches else f" Pretrained models: {', '.join(pretrained)}."
    advice = f"Pass a workdir, its {MODEL_FILE}, or for Hugging Face {HUB_PREFIX}USER/REPOSITORY."
    raise UserError(f"There is no model at {location}. {advice}" + (hint if pretrained and "/" not in name else ""))


def _download_timm_model(name: str) -> Path:
    """Downloads the weights of `timm/ARCHITECTURE.TAG`, and the config into the same directory."""
    architecture, _, tag = name.removeprefix(_TIMM_PREFIX).partition(".")
    require_timm_architecture(architecture, f"There is no model at {name} on this machine. ")
    if not tag:
        raise UserError(f"{name} lacks the tag of its weights. Use a full name, such as timm/efficientnet_b0.ra_in1k.")
    _download_from_hub(name, CONFIG_FILE)
    return _download_from_hub(name)


def _download_from_hub(name: str, default_file: str = MODEL_FILE) -> Path:
    if not (match := _HUB_NAME_PATTERN.fullmatch(name.removeprefix(HUB_PREFIX))):
        raise UserError(f"Invalid Hugging Face name {name!r}. Expected {HUB_PREFIX}USER/REPOSITORY[/FILE.safetensors].")
    import huggingface_hub

    file = match["file"] or default_file
    try:
        return Path(huggingface_hub.hf_hub_download(match["repository"], file))
    except Exception as error:  # huggingface_hub also raises the exceptions of its HTTP library
        prefix = "" if name.startswith(HUB_PREFIX) else f"There is no model at {name} on this machine. "
        raise UserError(
            f"{prefix}Cannot download {file} of {match['repository']} from Hugging Face ({type(error).__name__}). "
            "Check the name and the connection, and for a private repository set HF_TOKEN."
        ) from error
