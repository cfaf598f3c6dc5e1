"""Refusing the output of a model whose numbers have overflowed, since every measure of it would mean nothing."""

import torch
from torch import Tensor

from kvpop.errors import KvpopError


def check_finite(output: Tensor, dtype: torch.dtype) -> None:
    """Refuse an `output` with NaN or infinity in it. `dtype` is the model's."""
    if not output.isfinite().all():
        advice = "Run it in bfloat16 or float32." if dtype == torch.float16 else "Check its weights."
        raise KvpopError(
            f"The model's output is not finite: it overflows in {str(dtype).removeprefix('torch.')}. {advice}"
        )


class LogitsWatch:
    """A logits processor that changes nothing. `total` stays finite while each step's largest logits do."""

    def __init__(self, device: torch.device) -> None:
        self.total = torch.zeros((), device=device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Summed on the device, so that no step waits for it.
        self.total += scores.amax(-1).sum()
        return scores
