"""The exception for invalid user input, and the validators that raise it."""

import difflib
import numbers
from collections.abc import Collection


class UserError(ValueError):
    """Invalid input. The message names the cause and the fix; commands print it without a traceback.

    Examples:
        >>> import cnf_jax
        >>> try:
        ...     cnf_jax.get_config("mnist_dense:papr")
        ... except cnf_jax.UserError as error:
        ...     print(error)
        Unknown config variant 'papr'. Did you mean 'paper'?
    """


def create_unknown_name_error(kind: str, name: object, valid_names: Collection[str], advice: str = "") -> UserError:
    """Returns the error for a `name` that is not in `valid_names`. It suggests the closest match, or lists them all."""
    matches = difflib.get_close_matches(str(name).lower(), valid_names, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(sorted(valid_names))}."
    return UserError(f"Unknown {kind} {name!r}. {hint} {advice}".rstrip())


def require_choice(kind: str, name: object, valid_names: Collection[str]) -> None:
    if name not in valid_names:
        raise create_unknown_name_error(kind, name, valid_names)


def require_count(name: str, value: object, minimum: int, maximum: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not minimum <= value.__index__() <= maximum:
        raise UserError(f"{name} must be an integer from {minimum:,} to {maximum:,}, not {value!r}.")


def require_fraction(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise UserError(f"{name} must be a number of at least 0 and below 1, not {value!r}.")
