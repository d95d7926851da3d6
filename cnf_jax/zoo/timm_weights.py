"""Converts the state dict of a timm model to the arrays of an `Encoder`."""

import math
import re
from collections.abc import Mapping

import numpy as np

from cnf_jax.models.encoder_architectures import ARCHITECTURES, MobileArchitecture

# Each rule is (pattern, replacement). They are applied in order to each key of the state dict.
_RESNET_RULES = (
    (r"^(conv|bn)1\.", r"stem/\1."),
    (r"^layer(\d)\.(\d+)\.", r"stage_\1_block_\2/"),
    *((rf"/(conv|bn){index + 1}\.", rf"/conv_{index}/\1.") for index in range(3)),
    (r"downsample\.0\.", "shortcut/conv."),
    (r"downsample\.1\.", "shortcut/bn."),
    (r"^fc\.", "label_head/conv."),
)
_MOBILE_RULES = (
    (r"^(?:(conv)_stem|(bn)1)\.", r"stem/\1\2."),
    # The first stage has no expansion, so its norms have other numbers.
    (r"(?<=^blocks\.0\.\d\.)(?:(conv)_dw|(bn)1)\.", r"depthwise/\1\2."),
    (r"(?<=^blocks\.0\.\d\.)(?:(conv)_pw|(bn)2)\.", r"project/\1\2."),
    (r"\.(?:(conv)_pw|(bn)1)\.", r".expand/\1\2."),
    (r"\.(?:(conv)_dw|(bn)2)\.", r".depthwise/\1\2."),
    (r"\.(?:(conv)_pwl|(bn)3)\.", r".project/\1\2."),
    (r"\.se\.conv_(reduce|expand)\.", r".gate/\1/conv."),
    *((rf"^blocks\.{stage}\.(\d+)\.", rf"stage_{stage + 1}_block_\1/") for stage in range(7)),
    (r"^(?:(conv)_head|(bn)2)\.", r"final/\1\2."),
    (r"^classifier\.", "label_head/conv."),
)
_ARRAY_RULES = (
    (r"(.*)conv\.weight$", r"params/\1kernel"),
    (r"(.*)conv\.bias$", r"params/\1bias"),
    (r"(.*)bn\.weight$", r"params/\1norm/scale"),
    (r"(.*)bn\.bias$", r"params/\1norm/offset"),
    (r"(.*)bn\.running_mean$", r"batch_stats/\1norm/mean"),
    (r"(.*)bn\.running_var$", r"batch_stats/\1norm/variance"),
    (r"(.*)bn\.num_batches_tracked$", r"batch_stats/\1norm/batches"),
)
_DENSE_KERNEL_PATTERN = re.compile(r"(gate/\w+|hidden)/kernel$")  # timm stores these as 1×1 convolutions


def convert_state_dict(encoder: str, state_dict: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns the arrays by stored name, with kernels transposed to channels last."""
    rules, arrays = (*_list_module_rules(encoder), *_ARRAY_RULES), {}
    for name, array in state_dict.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        array = np.moveaxis(array, (0, 1), (-1, -2)) if array.ndim > 1 else array
        arrays[name] = array.reshape(-1, array.shape[-1]) if _DENSE_KERNEL_PATTERN.search(name) else array
    return arrays


def adapt_stem_kernel(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Adapts an RGB `kernel` of [*taps, 3, outputs] to `channels` inputs, as timm's `adapt_input_conv` does."""
    if channels == 1:
        return kernel.sum(-2, keepdims=True)
    return np.concatenate([kernel] * math.ceil(channels / 3), -2)[..., :channels, :] * np.float32(3 / channels)


def _list_module_rules(encoder: str) -> tuple[tuple[str, str], ...]:
    if not isinstance(architecture := ARCHITECTURES[encoder], MobileArchitecture):
        return _RESNET_RULES
    if not architecture.is_mobilenet:
        return _MOBILE_RULES
    # timm counts MobileNetV3's final convolution as a stage, and its `conv_head` follows the pooling.
    final_rule = (rf"^blocks\.{len(architecture.stages)}\.0\.(conv|bn)1?\.", r"final/\1.")
    return (final_rule, (r"^conv_head\.", "hidden/conv."), *_MOBILE_RULES)
