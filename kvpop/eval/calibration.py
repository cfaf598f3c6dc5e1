"""Measuring a model's queries before RoPE, for the `triattention` baseline."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.baselines.triattention import Calibration, bands
from kvpop.hf.models import describe
from kvpop.hf.routing import routed, routing_arguments
from kvpop.policy import LayerRule


@torch.no_grad()
def calibrate(model: PreTrainedModel, documents: Iterable[Tensor]) -> Calibration:
    """`documents` are token ids `[S]`, with S of 2 or more."""
    backbone, decoder = describe(model), model.get_decoder()
    horizons = backbone.shape.horizons
    rotations: list[Tensor] = []
    frequencies: dict[int, Tensor] = {}
    sums: list[Any] = [0] * len(horizons)
    magnitudes: list[Any] = [0] * len(horizons)

    def note_rotation(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        cos, sin = (part[0, :, : part.shape[-1] // 2].float() for part in kwargs["position_embeddings"])
        # Only the angle: some RoPE variants also scale, and that belongs to the query.
        rotations[:] = [torch.complex(cos, sin).sgn()]

    def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor, _: Tensor, scale: float) -> Tensor:
        (rotation,) = rotations
        unrotated = bands(query[0], rotation.shape[-1]) * rotation.conj()
        sums[layer] += unrotated.sum(1).cpu()
        magnitudes[layer] += unrotated.abs().sum(1).cpu()
        frequencies[layer] = rotation[1].angle().cpu()
        return LayerRule(layer, keys.shape[2], 1, horizons[layer]).attend_densely(query, keys, values, scale)[
            0
        ]

    count = 0
    with ExitStack() as undo:
        undo.enter_context(routed(model))
        for layer in decoder.layers:
            undo.enter_context(layer.self_attn.register_forward_pre_hook(note_rotation, with_kwargs=True))
        for tokens in documents:
            positions = torch.arange(len(tokens), device=model.device)[None]
            decoder(tokens[None].to(model.device), use_cache=False, **routing_arguments(attend, positions))
            count += len(tokens)
    return Calibration(
        torch.stack(sums) / count,
        torch.stack(magnitudes) / count,
        torch.stack(list(frequencies.values())),
        backbone.name,
        backbone.fingerprint,
    )
