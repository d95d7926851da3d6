"""Values that a config derives from others with `ConfigDict.get_ref`."""

import copy
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference

from cnf_jax.errors import UserError


def resolve_references(config: Any, new_values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the references of `config` by flat key, evaluated after assigning `new_values`. `config` is not changed.

    >>> config = ConfigDict({"train": {"epochs": 10}})
    >>> config.train.min_steps = config.train.get_ref("epochs") * 3
    >>> resolve_references(config, {"train.epochs": 2})
    {'train.epochs': 2, 'train.min_steps': 6}
    """
    references = copy.deepcopy(_find_references(ConfigDict(config), ""))
    old_values = {key: reference.get() for key, reference in references.items()}
    assigned = {key: value for key, value in new_values.items() if key in references}
    for key, value in assigned.items():
        _find_source(references[key], references.values()).set(value, type_safe=False)
    return {
        key: assigned[key] if key in assigned else _evaluate_reference(key, reference, old_values[key], assigned)
        for key, reference in references.items()
    }


def _find_references(section: ConfigDict, prefix: str) -> dict[str, FieldReference]:
    references: dict[str, FieldReference] = {}
    for name, field in section.items(preserve_field_references=True):
        if isinstance(section[name], ConfigDict):
            references |= _find_references(section[name], f"{prefix}{name}.")
        elif isinstance(field, FieldReference):
            references[f"{prefix}{name}"] = field
    return references


def _find_source(reference: FieldReference, fields: Collection[FieldReference]) -> FieldReference:
    """Returns the reference to assign to: the one that `reference` aliases, unless that is among `fields`.

    Assigning a reference to a placeholder wraps it in an alias, whereas any other field is replaced by the reference.
    """
    wrapped = reference._value
    is_alias = isinstance(wrapped, FieldReference) and not (reference._ops or wrapped._ops)
    return _find_source(wrapped, fields) if is_alias and not any(wrapped is field for field in fields) else reference


def _evaluate_reference(key: str, reference: FieldReference, old_value: Any, assigned: Mapping[str, Any]) -> Any:
    try:
        value = reference.get()
        # `(8, 16) * 2` repeats the tuple, where the config multiplies a number.
        if isinstance(old_value, numbers.Real) and isinstance(value, tuple | list) and value not in assigned.values():
            raise TypeError(f"expected a number, got {value!r}")
    except (TypeError, ValueError, ArithmeticError) as error:
        assignments = ", ".join(f"{name}={item!r}" for name, item in assigned.items())
        raise UserError(f"The config cannot derive {key} from {assignments} ({error}). Set {key} too.") from error
    return value
