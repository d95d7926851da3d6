"""The interface between the task-independent loading steps and the targets of one task."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

from cnf_jax.data.custom.config import CustomDataConfig
from cnf_jax.data.custom.header_scan import ScannedExample
from cnf_jax.data.custom.manifest import Manifest
from cnf_jax.data.custom.names import format_name_list
from cnf_jax.data.custom.splitting import Splits
from cnf_jax.data.dataset import Examples
from cnf_jax.data.input_spec import InputSpec
from cnf_jax.data.mask_encoding import MaskEncoding
from cnf_jax.errors import UserError


class TargetReader(abc.ABC):
    """Reads the targets of `manifest`. `loading` calls the methods in the order of their definition.

    For evaluation, `model_output_names` are the class or value names to which the targets are matched. For training,
    they are None, and the reader infers `output_names`.
    """

    names_field: ClassVar[str]  # the field of `Dataset` that stores `output_names`
    keeps_input_size: ClassVar[bool] = False  # whether the task applies `data.size`, instead of the reader

    def __init__(self, manifest: Manifest, config: CustomDataConfig, model_output_names: Sequence[str] | None) -> None:
        self.manifest, self.config = manifest, config
        self.is_training = model_output_names is None
        self.output_names = tuple(model_output_names or ())
        self.mask_encoding: MaskEncoding | None = None

    def read_targets(self) -> None:  # noqa: B027
        """Parses the targets of all splits, and removes the entries whose target is missing or ignored."""

    def resolve_names(self) -> None:  # noqa: B027
        """Replaces the labels of the splits in use with the names of their outputs."""

    def inspect_examples(self, examples: list[ScannedExample]) -> list[ScannedExample]:
        """Training only: completes `output_names` and `mask_encoding`, and returns the valid `examples`."""
        return examples

    @property
    def dataset_fields(self) -> dict[str, Any]:
        """Training only: the fields of `Dataset` that describe the targets."""
        return {self.names_field: self.output_names}

    def adapt_input_spec(self, input_spec: InputSpec) -> InputSpec:
        """Evaluation only: returns the model's `input_spec` with the `config` keys that affect the targets."""
        return input_spec

    @abc.abstractmethod
    def split_examples(self, examples: list[ScannedExample]) -> Splits:
        """Training only: returns stratified splits. Raises `UserError` if their targets cannot train a model."""

    def build_columns(self, examples: Sequence[ScannedExample]) -> Examples:
        """Returns the target columns that `ExampleDecoder` does not read from files."""
        return {}


def require_two_classes(class_names: Sequence[str], target_name: str) -> None:
    if len(class_names) < 2:
        found = format_name_list(class_names) or "ignored"
        raise UserError(f"Every {target_name} is {found}. Training requires at least two classes.")
