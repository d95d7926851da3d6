"""Validation of the options and inputs that all models share."""

from collections.abc import Sequence

from cnf_jax.errors import UserError

MAX_CLASSES = 2**20


def validate_input_shape(input_shape: Sequence[int]) -> None:
    if not 2 <= len(input_shape) <= 4 or min(input_shape) < 1:
        raise UserError(
            f"One example has shape {tuple(input_shape)}; expected 1 to 3 spatial axes and then a channel axis. "
            "For example, pass a batch of grayscale images as [batch, height, width, 1]."
        )


def require_boolean(name: str, value: object) -> None:
    if value not in (True, False):
        raise UserError(f"{name} must be True or False, not {value!r}.")
