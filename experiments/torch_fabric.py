"""A convolutional neural fabric in PyTorch: the reference implementation for the tests and the benchmark.

It must share no code with cnf_jax, so that the parity tests compare independent implementations.

    fabric = Fabric(input_shape=(32, 32, 3), layers=8, channels=32, num_classes=10)
    logits = fabric(torch.randn(64, 3, 32, 32))
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
TRANSPOSED_CONVOLUTIONS = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}
BATCH_NORMS = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}
CONVOLUTION_MODULES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}

Position = tuple[int, int]  # (layer, scale); scale 0 is the finest
INPUT: Position = (-1, 0)


def create_band_mask(coarse_channels: int, fine_channels: int) -> Tensor:
    """Returns the [coarse, fine] mask of the channels that a sparse edge connects, in either direction."""
    coarse, fine = torch.arange(coarse_channels)[:, None], torch.arange(fine_channels)
    if coarse_channels == fine_channels:
        return (coarse - fine).abs() <= 1
    return (2 * fine - 1 <= coarse) & (coarse <= 2 * fine + 2)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale_step: int, target_size: Sequence[int], groups: int = 1
) -> Tensor:
    rank = len(target_size)
    if scale_step >= 0:
        return CONVOLUTIONS[rank](x, weight, bias, stride=1 + scale_step, padding=1, groups=groups)
    padding = [1 - length % 2 for length in target_size]  # n pixels give 2n - 1, so an even length needs one more
    return TRANSPOSED_CONVOLUTIONS[rank](x, weight, bias, stride=2, padding=1, output_padding=padding, groups=groups)


class Edge(nn.Module):
    """A convolution with 3 taps per axis, to the same scale (`scale_step` 0), a coarser (1) or a finer one (-1).

    An up edge is a transposed convolution, which never multiplies the inserted zeros. Its weight is therefore
    [in, out, *mirrored taps], whereas other edges have [out, in, *taps].
    """

    def __init__(self, rank: int, in_channels: int, out_channels: int, scale_step: int, is_sparse: bool) -> None:
        super().__init__()
        self.rank, self.scale_step = rank, scale_step
        coarse, fine = (in_channels, out_channels) if scale_step < 0 else (out_channels, in_channels)
        self.weight = nn.Parameter(nn.init.kaiming_normal_(torch.empty(coarse, fine, *[3] * rank)))
        mask = create_band_mask(coarse, fine).view(coarse, fine, *[1] * rank).float() if is_sparse else None
        self.register_buffer("mask", mask)
        self.register_buffer("bias", None)  # until a norm is folded in

    def forward(self, x: Tensor, target_size: Sequence[int]) -> Tensor:
        weight = self.weight if self.mask is None else self.weight * self.mask
        return convolve(x, weight, self.bias, self.scale_step, target_size)

    def scale_outputs(self, gain: Tensor) -> None:
        """Multiplies each output channel by its entry of `gain`, and folds the mask into the weight."""
        self.weight.movedim(1 if self.scale_step < 0 else 0, -1).mul_(gain)
        if self.mask is not None:
            self.weight.mul_(self.mask)
            self.mask = None


class GroupedEdge(nn.Module):
    """A sparse `Edge` that skips the masked zeros by running one depthwise convolution per offset in the band."""

    def __init__(self, masked_edge: Edge) -> None:
        super().__init__()
        self.scale_step = masked_edge.scale_step
        weight = (masked_edge.weight * masked_edge.mask).detach()
        weight = weight.transpose(0, 1) if self.scale_step < 0 else weight
        out_channels, in_channels = weight.shape[:2]
        rows = torch.arange(out_channels)
        # The first input channel of each output's band, after padding the input with one zero channel at each end.
        starts, fan_in = {1: (rows, 3), 0.5: ((rows + 1) // 2, 2), 2: (2 * rows, 4)}[in_channels / out_channels]
        self.register_buffer("columns", starts + torch.arange(fan_in)[:, None])  # input channels, by offset and output
        self.register_buffer("bias", None)
        padded = F.pad(weight.movedim(1, -1), (1, 1)).movedim(-1, 1)
        self.weights = nn.ParameterList(padded[rows, columns].unsqueeze(1).contiguous() for columns in self.columns)

    def forward(self, x: Tensor, target_size: Sequence[int]) -> Tensor:
        in_channels, out_channels = x.shape[1], self.columns.shape[1]
        padded = F.pad(x.movedim(1, -1), (1, 1))
        total = None
        for offset, weight in enumerate(self.weights):
            channels = slice(offset, offset + in_channels) if in_channels == out_channels else self.columns[offset]
            shifted, bias = padded[..., channels].contiguous().movedim(-1, 1), None if offset else self.bias
            term = convolve(shifted, weight, bias, self.scale_step, target_size, groups=out_channels)
            total = term if total is None else total.add_(term)
        return total

    def scale_outputs(self, gain: Tensor) -> None:
        for weight in self.weights:
            weight.movedim(0, -1).mul_(gain)


class Node(nn.Module):
    """Sums the incoming edges, and applies batch norm and ReLU."""

    def __init__(self, rank: int, channels: int, edges: dict[Position, Edge]) -> None:
        super().__init__()
        self.sources = list(edges)
        self.edges = nn.ModuleList(edges.values())
        self.norm = BATCH_NORMS[rank](channels, eps=1e-5)

    def forward(self, feature_maps: dict[Position, Tensor], size: Sequence[int]) -> Tensor:
        terms = (edge(feature_maps[source], size) for source, edge in zip(self.sources, self.edges, strict=True))
        total = next(terms)
        for term in terms:
            total += term  # in place is safe: a convolution's gradient does not need its output
        return self.norm(total).relu_()

    def fold_norm(self) -> None:
        gain = self.norm.weight * (self.norm.running_var + self.norm.eps).rsqrt()
        for edge in self.edges:
            edge.scale_outputs(gain)
        self.edges[0].bias = self.norm.bias - gain * self.norm.running_mean
        self.norm = nn.Identity()


def create_graph(layers: int, scales: int, task: str) -> dict[Position, list[Position]]:
    """Returns the sources of every node, in a topological order that ends at the output node."""
    sources = {(0, scale): [(0, scale - 1) if scale else INPUT] for scale in range(scales)}
    output_direction = {"classification": 1, "segmentation": -1}[task]
    for layer in range(1, layers):
        for scale in range(scales)[::output_direction]:
            candidates = [(layer - 1, scale - 1), (layer - 1, scale), (layer - 1, scale + 1)]
            if layer == layers - 1:
                candidates.append((layer, scale - output_direction))
            sources[layer, scale] = [source for source in candidates if 0 <= source[1] < scales]
    return sources


class Fabric(nn.Module):
    """Maps [batch, channels, *size] to logits: [batch, classes], or [batch, classes, *size] for segmentation.

    `input_shape` is (*size, channels). It sets the rank and the default scale count; inputs may have any size.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        layers: int,
        channels: int,
        num_classes: int,
        connectivity: str = "dense",
        doubling: bool = False,
        scales: int | None = None,
        task: str = "classification",
    ) -> None:
        super().__init__()
        *size, in_channels = input_shape
        rank = len(size)
        scales = scales or 1 + (max(size) - 1).bit_length()  # halve until one pixel is left
        widths = [channels * 2**scale if doubling else channels for scale in range(scales)]
        is_sparse = {"dense": False, "sparse": True}[connectivity]

        def create_edge(source: Position, scale: int) -> Edge:
            if source == INPUT:
                return Edge(rank, in_channels, channels, scale_step=0, is_sparse=False)
            return Edge(rank, widths[source[1]], widths[scale], scale_step=scale - source[1], is_sparse=is_sparse)

        graph = create_graph(layers, scales, task)
        self.task, self.positions = task, list(graph)
        self.nodes = nn.ModuleList(
            Node(rank, widths[scale], {source: create_edge(source, scale) for source in sources})
            for (_, scale), sources in graph.items()
        )
        self.head = CONVOLUTION_MODULES[rank](widths[self.positions[-1][1]], num_classes, kernel_size=1)

    def forward(self, x: Tensor) -> Tensor:
        feature_maps = {INPUT: x}
        for (layer, scale), node in zip(self.positions, self.nodes, strict=True):
            feature_maps[layer, scale] = node(feature_maps, size=[-(-length // 2**scale) for length in x.shape[2:]])
            feature_maps.pop((layer - 2, scale), None)  # no later node reads it, so inference holds at most two layers
        logits = self.head(feature_maps[self.positions[-1]])
        return logits if self.task == "segmentation" else logits.flatten(2).mean(2)

    def group_edges(self) -> "Fabric":
        """Replaces the masked convolutions with equivalent grouped convolutions, and returns `self`."""
        for node in self.nodes:
            node.edges = nn.ModuleList(edge if edge.mask is None else GroupedEdge(edge) for edge in node.edges)
        return self

    @torch.no_grad()
    def fold_norms(self) -> "Fabric":
        """Folds the evaluation-mode batch norms into the convolutions, and returns `self`."""
        for node in self.nodes:
            node.fold_norm()
        return self.eval().requires_grad_(False)
