"""The Convolutional Neural Fabric of Saxena and Verbeek (2016), as a Linen module."""

import functools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jaxtyping import Array

from cnf_jax.errors import UserError, require_choice, require_count, require_fraction
from cnf_jax.fabric import forward, lowerings, parameters
from cnf_jax.fabric.layer import FeatureMaps
from cnf_jax.fabric.norms import NORMS
from cnf_jax.fabric.parameters import INITIALIZERS
from cnf_jax.fabric.rules import EDGES, NODES
from cnf_jax.fabric.spec import FabricSpec
from cnf_jax.fabric.topology import Node, Topology, count_full_scales, create_trellis_edges, select_edges
from cnf_jax.fabric.upsampling import Signal, upsample_linear
from cnf_jax.models.detection_head import DetectionHead
from cnf_jax.models.heads import ExitHead, HeadSpec, apply_head, pool_spatial_axes
from cnf_jax.models.validation import MAX_CLASSES, require_boolean, validate_input_shape
from cnf_jax.runtime import hardware

MAX_LAYERS = 1024
MAX_SCALES = 32
MAX_STRIDE = 32
MAX_CHANNELS = 2**20
TASK_TARGETS = {
    "classification": ("label",),
    "segmentation": ("mask",),
    "joint": ("label", "mask"),
    "detection": ("boxes",),
}
EXITS_COLLECTION = "exits"  # the collection that receives the early exits' logits during training, if it is mutable


class Fabric(nn.Module):
    """A trellis of layers × scales × channels, for signals of rank 1, 2 or 3.

    Attributes:
        layers: The depth, including the first and the last layer.
        channels: The width of every scale (of the finest, with `doubling`), or a tuple of one width per scale.
        num_classes: The output count of the label head, or of the mask head when `task` is "segmentation".
        connectivity: "dense", or "sparse", where each channel reads only `band` adjacent channels.
        band: The number of input channels that each output channel of a sparse edge reads.
        doubling: Whether to double the channels at each coarser scale, up to `max_channels`.
        max_channels: The upper limit of `doubling`.
        widths: Multipliers of `channels` for the finest scales; the last one applies to all coarser scales.
            `doubling`, `share_scales` and a tuple of `channels` override it; that tuple then also overrides `scales`.
        scales: The number of scales. By default, as many as reduce the input of `init` to one pixel.
        task: "classification" (a pooled head), "segmentation" (a per-pixel head), "joint", which has both and returns
            `{"label": ..., "mask": ...}`, or "detection" (a `DetectionHead` on every scale).
        stride: The side of the blocks of input pixels that form one pixel of the finest scale. The logits of a mask
            are interpolated linearly to the size of the input.
        resampling: The down and up edges between layers: "convolution" for 3 taps per axis and stride 2, or "pooling"
            for a single tap, after average pooling or before nearest-neighbor upsampling.
        num_mask_classes: The output count of a joint fabric's mask head.
        node: "relu", "hard_swish", "maxout", or a registered name.
        edge: "convolution", or a registered name.
        norm: "batch", "group", or "none" for only a bias.
        residual: Whether to add the source of each same-scale edge to its target, after the norm.
        share_scales: Whether all scales share one kernel per layer and edge kind.
        dropout: The fraction of each node's activations that is dropped in training.
        drop_connect: The fraction of each edge's weights that is dropped in training, resampled for each batch.
        initializer: "he", or "identity" for edges that start as noisy copies.
        edges: The labels of the edges to include, such as "layer_3/down_to_2". By default, the whole trellis.
        exits: The depths after which an exit head reads the means of all scales. If `layers` is one of them, that
            exit head is the fabric's output.
        remat: Whether to store the maps of only about 2√L layers for the backward pass, and recompute the others.
        dtype: The dtype of the feature maps. Weights, statistics and logits are always float32.
        lowering: The implementation of the edges. "auto" selects it by backend; "reference" supports forward-mode
            autodiff.

    Examples:
        >>> import cnf_jax
        >>> cnf_jax.create_model("fabric", task="segmentation", num_classes=3).head_specs
        (HeadSpec(target='mask', output_count=3, is_per_pixel=True),)
    """

    layers: int = 8
    channels: int | Sequence[int] = 64
    num_classes: int = 10
    connectivity: str = "dense"
    band: int = 3
    doubling: bool = False
    max_channels: int | None = None
    scales: int | None = None
    task: str = "classification"
    num_mask_classes: int | None = None
    node: str = "relu"
    edge: str = "convolution"
    norm: str = "batch"
    residual: bool = False
    share_scales: bool = False
    dropout: float = 0.0
    drop_connect: float = 0.0
    initializer: str = "he"
    remat: bool = False
    dtype: Any = jnp.float32
    lowering: str = "auto"
    widths: tuple[float, ...] = ()
    edges: tuple[str, ...] = ()
    exits: tuple[int, ...] = ()
    stride: int = 1
    resampling: str = "convolution"

    def __post_init__(self) -> None:
        if isinstance(self.channels, list):  # a module must be hashable, and JSON has no tuples
            object.__setattr__(self, "channels", tuple(self.channels))
        for name in ("widths", "edges", "exits"):
            value = getattr(self, name)
            is_iterable = isinstance(value, Iterable) and not isinstance(value, str)
            object.__setattr__(self, name, tuple(value) if is_iterable else (value,))
        _validate_options(self)
        _validate_widths(self)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Signal, train: bool = False) -> Array | dict[str, Array]:
        """Returns the logits: [batch, outputs] from a pooled head, [batch, *size, outputs] from a per-pixel head."""
        outputs = self._apply_layers(x, train)
        with hardware.configure_tracing(self.dtype):
            exit_logits = {
                depth: ExitHead(self.num_classes, name=f"exit_{depth}")(feature_maps)
                for depth, feature_maps in outputs.exits.items()
            }
            early_logits = tuple(logits for depth, logits in exit_logits.items() if depth < self.layers)
            if early_logits and train and not self.is_initializing():
                self.sow(EXITS_COLLECTION, "logits", early_logits, reduce_fn=operator.add)
            if self.layers in exit_logits:
                return exit_logits[self.layers]
            if self.task == "detection":
                return DetectionHead(self.num_classes, self.stride, self.lowering, name="boxes_head")(outputs.maps)
            embeddings = self._compute_embeddings(outputs)
            logits = {head.target: apply_head(head, embeddings[head.target], self.lowering) for head in self.head_specs}
            if "mask" in logits and self.stride > 1:
                logits["mask"] = upsample_linear(logits["mask"], self.stride)[:, *map(slice, x.shape[1:-1])]
        return logits if len(logits) > 1 else logits.popitem()[1]

    def features(self, x: Signal, train: bool = False) -> tuple[Signal, ...]:
        """Returns the last layer's feature maps, finest first. Call it with `apply(..., method="features")`."""
        feature_maps = self._apply_layers(x, train).maps
        return tuple(feature_maps[scale] for scale in sorted(feature_maps))

    @property
    def head_specs(self) -> tuple[HeadSpec, ...]:
        """The heads that `task` selects."""
        pairs = zip(TASK_TARGETS[self.task], (self.num_classes, self.num_mask_classes or 0), strict=False)
        return tuple(HeadSpec(target, count, is_per_pixel=target == "mask") for target, count in pairs)

    @nn.nowrap
    def list_output_nodes(self, scale_count: int) -> tuple[Node, ...]:
        """Returns the node that each head reads, or no nodes if the output is an exit head, which reads all scales."""
        if self.task == "detection":
            return tuple(Node(self.layers - 1, scale) for scale in range(scale_count))
        heads = () if self.layers in self.exits else self.head_specs
        return tuple(Node(self.layers - 1, 0 if head.is_per_pixel else scale_count - 1) for head in heads)

    @nn.nowrap
    def create_fabric_spec(self, input_shape: Sequence[int], scales: int | None = None) -> FabricSpec:
        """Returns the spec for `input_shape`, which is [*size, channels]. `scales` replaces the default scale count."""
        validate_input_shape(input_shape)
        if self.task == "detection" and len(input_shape) != 3:
            raise UserError(f"A detector takes 2-D images, not inputs of shape {list(input_shape)}.")
        *size, channels = input_shape
        input_shape = (*(-(-length // self.stride) for length in size), channels * self.stride ** len(size))
        widths = _compute_widths(self, self.scales or scales or count_full_scales(tuple(input_shape[:-1])))
        output_nodes = self.list_output_nodes(len(widths))
        # The last layer's edges have one direction. A joint fabric's lead to the finest scale, and its pooled head
        # reads the coarsest node, where they start.
        output_scale = min((node.scale for node in output_nodes), default=None)
        edges = create_trellis_edges(self.layers, len(widths), output_scale)
        if self.edges:
            edges = select_edges(self.edges, edges, self.layers, output_nodes)
        band = self.band if self.connectivity == "sparse" else None
        return FabricSpec(
            Topology(tuple(input_shape), widths, edges, band, tuple(sorted(self.exits)), self.resampling == "pooling"),
            node=NODES[self.node],
            edge=EDGES[self.edge],
            norm=self.norm,
            residual=self.residual,
            share_scales=self.share_scales,
            dropout=self.dropout,
            drop_connect=self.drop_connect,
            initializer=self.initializer,
            remat=self.remat,
            lowering=self.lowering,
        )

    @nn.nowrap
    def _apply_layers(self, x: Signal, train: bool, lateral_inputs: FeatureMaps | None = None) -> forward.FabricOutputs:
        if self.is_initializing() and not self.has_variable("params", "stem"):
            self._create_variables(self.create_fabric_spec(x.shape[1:]))
        fabric_spec, params, batch_stats = self._read_variables(x.shape[1:])
        train, x = (
            train and not self.is_initializing(),
            _move_blocks_to_channels(jnp.asarray(x, self.dtype), self.stride),
        )
        key = self.make_rng("dropout") if train and (self.dropout or self.drop_connect) else None
        with hardware.configure_tracing(self.dtype):
            scan_state = self._create_scan_state(fabric_spec, x)
            outputs = forward.apply_fabric(fabric_spec, params, batch_stats, x, train, key, scan_state, lateral_inputs)
        if train and self.is_mutable_collection("batch_stats"):
            for group_name, group_stats in outputs.batch_stats.items():
                self.put_variable("batch_stats", group_name, group_stats)
        return outputs

    @nn.nowrap
    def _compute_embeddings(self, outputs: forward.FabricOutputs) -> dict[str, Array]:
        """Returns the input of each head, by target name."""
        maps = outputs.maps
        return {
            head.target: maps[0] if head.is_per_pixel else pool_spatial_axes(maps[max(maps)])
            for head in self.head_specs
        }

    @nn.nowrap
    def _create_scan_state(self, fabric_spec: FabricSpec, x: Signal) -> forward.ScanState | None:
        """Returns the state to carry through the layers. Only `FabricStates` has one."""
        return None

    def _create_variables(self, fabric_spec: FabricSpec) -> None:
        key = self.make_rng("params")
        if not isinstance(key, jax.core.Tracer):  # a traced `init` may compute only shapes, which need no memory
            shapes = jax.eval_shape(functools.partial(parameters.init_params, fabric_spec), key)
            count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
            hardware.require_memory(4 * count, f"A fabric of {count:,} weights", "Use fewer channels or layers.")
        for name, value in parameters.init_params(fabric_spec, key).items():
            self.put_variable("params", name, value)
        for name, value in parameters.init_batch_stats(fabric_spec).items():
            self.put_variable("batch_stats", name, value)

    def _read_variable(self, collection: str, name: str) -> Any:
        if not self.has_variable(collection, name):
            raise UserError(f"The variables lack {collection}/{name}. Pass every collection that `init` returned.")
        return unfreeze(self.get_variable(collection, name))

    def _read_variables(self, input_shape: Sequence[int]) -> tuple[FabricSpec, dict[str, Any], dict[str, Any]]:
        """Returns the spec, the parameters and the batch statistics, after validating them against `input_shape`."""
        stem = self._read_variable("params", "stem")
        *kernel_size, input_channels, _ = stem["kernel"].shape
        input_channels //= self.stride ** len(kernel_size)
        if (len(input_shape) - 1, input_shape[-1]) != (len(kernel_size), input_channels):
            expected = ", ".join(["batch", *["size"] * len(kernel_size), str(input_channels)])
            actual = ", ".join(["batch", *map(str, input_shape)])
            raise UserError(f"This fabric takes inputs of shape [{expected}], not [{actual}].")
        scale_count = len(self._read_variable("params", "layers_0_to_0")["norms"])  # fixed by the input of `init`
        fabric_spec = self.create_fabric_spec(input_shape, scale_count)
        group_names = [layer_group.name for layer_group in fabric_spec.topology.layer_groups]
        batch_stats = {name: self._read_variable("batch_stats", name) for name in group_names if self.norm == "batch"}
        params = {"stem": stem} | {name: self._read_variable("params", name) for name in group_names}
        parameters.check_kernels(fabric_spec, params)
        return fabric_spec, params, batch_stats


def _move_blocks_to_channels(x: Signal, stride: int) -> Signal:
    """Turns each block of `stride` pixels per axis into one pixel, which makes the stem a strided convolution."""
    if stride == 1:
        return x
    x = jnp.pad(x, [(0, 0), *((0, -length % stride) for length in x.shape[1:-1]), (0, 0)])
    size = [length // stride for length in x.shape[1:-1]]
    blocks = x.reshape(len(x), *(count for length in size for count in (length, stride)), x.shape[-1])
    last_axis = blocks.ndim - 1
    return blocks.transpose(0, *range(1, last_axis, 2), *range(2, last_axis, 2), last_axis).reshape(len(x), *size, -1)


def _compute_widths(fabric: Fabric, scale_count: int) -> tuple[int, ...]:
    """Returns the channel count of each scale, finest first."""
    if isinstance(fabric.channels, Sequence):
        return tuple(fabric.channels)
    conflicts_with_sharing = fabric.share_scales and len(set(fabric.widths)) > 1
    if fabric.widths and not (fabric.doubling or conflicts_with_sharing):
        multipliers = [fabric.widths[min(scale, len(fabric.widths) - 1)] for scale in range(scale_count)]
        return tuple(max(1, round(multiplier * fabric.channels)) for multiplier in multipliers)
    widths = [fabric.channels << scale if fabric.doubling else fabric.channels for scale in range(scale_count)]
    widths = [int(min(width, fabric.max_channels or width)) for width in widths]
    if widths[-1] > MAX_CHANNELS:
        raise UserError(f"doubling reaches {widths[-1]:,} channels; the limit is {MAX_CHANNELS:,}. Set max_channels.")
    return tuple(widths)


def _validate_options(fabric: Fabric) -> None:
    require_count("layers", fabric.layers, 2, MAX_LAYERS)
    require_count("band", fabric.band, 3, 2 * MAX_CHANNELS)
    require_count("num_classes", fabric.num_classes, 1, MAX_CLASSES)
    require_choice("connectivity", fabric.connectivity, ("dense", "sparse"))
    require_choice("resampling", fabric.resampling, ("convolution", "pooling"))
    require_choice("task", fabric.task, TASK_TARGETS)
    require_choice("norm", fabric.norm, NORMS)
    require_choice("initializer", fabric.initializer, INITIALIZERS)
    require_choice("lowering", fabric.lowering, lowerings.LOWERING_NAMES)
    for name in ("doubling", "residual", "share_scales", "remat"):
        require_boolean(name, getattr(fabric, name))
    require_fraction("dropout", fabric.dropout)
    require_fraction("drop_connect", fabric.drop_connect)
    _ = NODES[fabric.node], EDGES[fabric.edge]  # each lookup raises UserError for an unregistered name
    if fabric.task == "joint":
        require_count("num_mask_classes", fabric.num_mask_classes, 1, MAX_CLASSES)
    if fabric.scales is not None:
        require_count("scales", fabric.scales, 1, MAX_SCALES)
    for depth in fabric.exits:
        require_count("Each entry of exits", depth, 2, fabric.layers)
    require_count("stride", fabric.stride, 1, MAX_STRIDE)
    if fabric.exits and fabric.task != "classification":
        raise UserError(f"exits are pooled heads, and need task='classification', not {fabric.task!r}. Remove exits.")
    if fabric.edges and not (fabric.scales or isinstance(fabric.channels, tuple)):
        raise UserError(f"edges needs a fixed number of scales, but scales is {fabric.scales}. Set scales too.")


def _validate_widths(fabric: Fabric) -> None:
    widths = fabric.channels if isinstance(fabric.channels, tuple) else (fabric.channels,)
    require_count("The number of widths in channels", len(widths), 1, MAX_SCALES)
    for width in widths:
        require_count("channels", width, 1, MAX_CHANNELS)
    # A config sets `widths` and `scales` together, so a tuple of `channels` overrides both without a conflict.
    has_scales_conflict = not fabric.widths and fabric.scales not in (None, len(widths))
    if isinstance(fabric.channels, tuple) and (fabric.doubling or has_scales_conflict):
        raise UserError(f"channels={widths} already sets one width per scale. Remove doubling and scales.")
    if not all(isinstance(factor, numbers.Real) and 0 < factor * widths[0] <= MAX_CHANNELS for factor in fabric.widths):
        raise UserError(f"widths must be positive multipliers of channels, such as 0.5,1,2, not {fabric.widths}.")
    if fabric.max_channels is not None:
        if not fabric.doubling:
            raise UserError(f"max_channels={fabric.max_channels} needs doubling. Set doubling, or remove max_channels.")
        require_count("max_channels", fabric.max_channels, widths[0], MAX_CHANNELS)
    if fabric.share_scales and (fabric.doubling or len(set(widths)) > 1):
        raise UserError("share_scales needs the same width at each scale. Set channels to one number; remove doubling.")
