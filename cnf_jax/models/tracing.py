"""Uses the jaxpr of any model to count its products, and to initialize it without a forward pass."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr


class Product(NamedTuple):
    """The cost of a convolution or a matrix product, summed over the iterations of any enclosing scans."""

    is_convolution: bool
    multiply_adds: int
    output_count: int


def trace_products(
    model: nn.Module, variables: Any, input_shape: Sequence[int], method: str = "__call__"
) -> list[Product]:
    """Returns the products that `method` needs for one example. It reads only the shapes of `variables`."""
    example = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    apply = functools.partial(clone_with_reference_lowering(model).apply, train=False, method=method)
    jaxpr = jax.make_jaxpr(apply)(variables, example).jaxpr
    return list(_find_products(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], iteration_count=1))


def init_variables(model: nn.Module, key: jax.Array, input_shape: Sequence[int]) -> Any:
    """Returns `model.init` on zeros, without compiling or running the operations that no variable depends on."""
    example = jnp.zeros((1, *input_shape))
    traced, shapes = jax.make_jaxpr(functools.partial(model.init, train=False), return_shape=True)(key, example)
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(jaxpr, traced.consts, key, example))


def clone_with_reference_lowering(model: nn.Module) -> nn.Module:
    """Returns a clone in which `model` and its module fields use the reference lowering.

    The optimized lowerings add or skip multiplications by zero, so their operations differ from the definition.
    """
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.name != "parent"}
    changes: dict[str, Any] = {
        name: clone_with_reference_lowering(value) for name, value in fields.items() if isinstance(value, nn.Module)
    }
    if "lowering" in fields:
        changes["lowering"] = "reference"
    return model.clone(**changes)


def _find_products(jaxpr: Any, iteration_count: int) -> Iterator[Product]:
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive in (lax.conv_general_dilated_p, lax.dot_general_p):
            output_count, kernel = iteration_count * equation.outvars[0].aval.size, equation.invars[1].aval
            if equation.primitive is lax.dot_general_p:
                (_, contracted_axes), _ = params["dimension_numbers"]
                fan_in = math.prod(kernel.shape[axis] for axis in contracted_axes)
                yield Product(False, output_count * fan_in, output_count)
            else:
                fan_in = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
                yield Product(True, output_count * fan_in // math.prod(params["lhs_dilation"]), output_count)
        scan_length = params["length"] if equation.primitive is lax.scan_p else 1
        for inner_jaxpr in jax.tree.leaves(list(params.values())):
            if isinstance(inner_jaxpr, Jaxpr | ClosedJaxpr):
                yield from _find_products(inner_jaxpr, iteration_count * scan_length)
