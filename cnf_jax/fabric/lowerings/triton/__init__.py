"""Fused layers as a few Triton kernels. docs/gpu.md describes the design.

`backend` applies a layer as a sequence of `stages`. Each is one differentiable function in `gradients`, whose
`operations` launch `kernels` with the `index_tables`, the `block_sizes` and weights in the `weight_layout`.
"""
