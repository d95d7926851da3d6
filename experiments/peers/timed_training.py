"""The training loop of the PyTorch peers whose schedule spans a given time."""

import math
import time
from collections.abc import Callable

import torch

VALIDATION_COUNT, WARMUP_FRACTION = 10, 0.03
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()  # emulated bfloat16 is slower than float32

Scores = dict[str, float]


def train_for_duration(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    compute_batch_loss: Callable[[], torch.Tensor],
    score_validation: Callable[[], Scores],
    metric_name: str,
    seconds: float,
) -> dict[str, object]:
    """Trains with a cosine schedule, and restores the best weights. Returns entries of result.json."""
    (parameter_group,) = optimizer.param_groups
    peak_rate, start_time, step_count, best_scores = parameter_group["lr"], time.monotonic(), 0, {metric_name: -1.0}
    for validation_index in range(1, VALIDATION_COUNT + 1):
        model.train()
        while (progress := (time.monotonic() - start_time) / seconds) < validation_index / VALIDATION_COUNT:
            parameter_group["lr"] = peak_rate * min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
            optimizer.zero_grad()
            compute_batch_loss().backward()
            optimizer.step()
            step_count += 1
        model.eval()
        scores = score_validation()
        print("score", scores[metric_name], flush=True)
        if scores[metric_name] > best_scores[metric_name]:
            best_scores, best_state = scores, {name: value.clone() for name, value in model.state_dict().items()}
    print("finished", flush=True)
    model.load_state_dict(best_state)
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return {"parameters": parameter_count, "steps": step_count, "validation": best_scores}
