"""Look-up by name of the built-in components and of those that a user's config file registers."""

from collections.abc import Callable
from typing import Generic, TypeVar, overload

from cnf_jax.errors import UserError, create_unknown_name_error

T = TypeVar("T")


class Registry(Generic[T]):
    """Maps names to components of `expected_type`. Error messages call a component `kind`, such as "loss"."""

    def __init__(self, kind: str, expected_type: type = object) -> None:
        self.kind, self._expected_type = kind, expected_type
        self._components: dict[str, T] = {}

    @overload
    def register(self, name: str) -> Callable[[T], T]: ...
    @overload
    def register(self, name: str, component: T) -> T: ...
    def register(self, name: str, component: T | None = None) -> T | Callable[[T], T]:
        """Registers a component under a name that configs can select, directly or as a decorator.

        Args:
            name: The name. Registering it again replaces the component, so a notebook cell can be rerun.
            component: The function, class or rule. Omit it to get a decorator.

        Returns:
            `component` unchanged, or the decorator.

        Raises:
            UserError: If the registry requires a type, such as `NodeRule`, that `component` does not have.

        Examples:
            >>> import cnf_jax
            >>> @cnf_jax.register_metric("confidence")
            ... def compute_confidence(probabilities, labels):
            ...     return probabilities.max(-1)
            >>> config = cnf_jax.get_config("quickstart")
            >>> config.evaluate.metrics = ("confidence",)
        """
        if component is None:
            return lambda decorated: self.register(name, decorated)
        if not isinstance(component, self._expected_type):
            type_name = self._expected_type.__name__
            raise UserError(f"The {self.kind} {name!r} must be a cnf_jax.{type_name}, not {component!r}.")
        self._components[name] = component
        return component

    def __getitem__(self, name: str) -> T:
        if name not in self._components:
            advice = f"For a custom {self.kind}, first load the config file that registers it."
            raise create_unknown_name_error(self.kind, name, self._components, advice)
        return self._components[name]

    def list_names(self) -> list[str]:
        return sorted(self._components)
