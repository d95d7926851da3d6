"""Builds edge convolutions whose gradients are forward convolutions too.

On a CPU, the convolutions that autodiff emits are up to 100 times slower than a forward convolution. Down and up edges
are adjoint, and a same edge is self-adjoint, so each edge's input gradient is another edge's forward pass.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from cnf_jax.fabric.geometry import ADJOINT_KINDS, Convolution, EdgeGeometry

Padding = Sequence[tuple[int, int]]
Correlation = Callable[[Array, Array, Padding, int], Array]  # (x, kernel at its valid taps, padding, stride) -> output


def create_convolution(
    forward: Convolution, transpose_channels: Callable[[Array], Array], compute_kernel_gradient: Convolution
) -> Convolution:
    """Adds a VJP to `forward`. `compute_kernel_gradient(x, cotangent, geometry)` omits up edges and invalid taps."""

    def compute_adjoint(kernel: Array) -> Array:
        return transpose_channels(jnp.flip(kernel, range(kernel.ndim - 2)))

    def compute_padded_gradient(x: Array, cotangent: Array, geometry: EdgeGeometry) -> Array:
        tap_padding = [(taps.start, 3 - taps.stop) for taps in geometry.valid_taps]
        return jnp.pad(compute_kernel_gradient(x, cotangent, geometry), [*tap_padding, (0, 0), (0, 0)])

    def compute_gradients(geometry: EdgeGeometry, residuals: tuple, cotangent: Array) -> tuple[Array, Array]:
        (x, kernel), adjoint_geometry = residuals, dataclasses.replace(geometry, kind=ADJOINT_KINDS[geometry.kind])
        x_gradient = forward(cotangent, compute_adjoint(kernel), adjoint_geometry)
        if geometry.kind == "up":
            return x_gradient, compute_adjoint(compute_padded_gradient(cotangent, x, adjoint_geometry))
        return x_gradient, compute_padded_gradient(x, cotangent, geometry)

    convolve = jax.custom_vjp(forward, nondiff_argnums=(2,))
    convolve.defvjp(lambda x, kernel, geometry: (forward(x, kernel, geometry), (x, kernel)), compute_gradients)
    return convolve


def compute_padding(geometry: EdgeGeometry) -> list[tuple[int, int]]:
    """Returns the minimal zero padding per axis for the valid taps of a same or down edge."""
    axes = zip(geometry.valid_taps, geometry.fine_size, geometry.coarse_size, strict=True)
    return [(1 - taps.start, geometry.stride * (coarse - 1) + taps.stop - 1 - fine) for taps, fine, coarse in axes]


def convolve_valid_taps(correlate: Correlation, x: Array, kernel: Array, geometry: EdgeGeometry) -> Array:
    """Computes any edge with `correlate`, without multiplying invalid taps or the zeros that an up edge inserts."""
    if geometry.kind != "up":
        return correlate(x, kernel[geometry.valid_taps], compute_padding(geometry), geometry.stride)

    def compute_phases(taps: tuple[slice, ...], padding: Padding) -> Array:
        """Recurses over the axes. On each, out[2i] = w[1] x[i] and out[2i+1] = w[0] x[i] + w[2] x[i+1]."""
        if (axis := len(taps)) == len(geometry.fine_size):
            return correlate(x, kernel[taps], padding, 1)
        even = compute_phases((*taps, slice(1, 2)), [*padding, (0, 0)])
        if geometry.fine_size[axis] == 1:
            return even
        has_next = int(geometry.coarse_size[axis] > 1)
        odd = compute_phases((*taps, slice(0, 1 + 2 * has_next, 2)), [*padding, (0, has_next)])
        interleaved = lax.collapse(jnp.stack([even, odd], axis + 1), axis, axis + 2)
        return lax.slice_in_dim(interleaved, 0, geometry.fine_size[axis], axis=axis)

    return compute_phases((), [])
