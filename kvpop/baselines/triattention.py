"""TriAttention: the attention that a key can expect from a model's typical query, at distances to come."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_format
from kvpop.kernels import Rope
from kvpop.migrations.records import upgraded_calibration
from kvpop.policy import CachedTokens, ModelIdentity, RoundPolicy
from kvpop.tensor_files import read_tensors, write_tensors

FORMAT = "kvpop-calibration"
FORMAT_VERSION = 1
_DISTANCES = 17  # 1, 2, 4 ... 65,536


@dataclass
class QueryStatistics:
    """Of each query head's RoPE bands before rotation, `[layers, Hq, bands]`; `frequencies` is `[layers, bands]`.

    A layer with narrower heads than others has zeros after its last band.
    """

    mean: Tensor
    """Complex."""
    magnitude: Tensor
    frequencies: Tensor
    origin: dict[str, str]
    """The file's header, with the `identity` of the model."""

    def check(self, model: ModelIdentity) -> None:
        made_for = ModelIdentity.model_validate_json(
            upgraded_calibration(self.origin, model.shape)["identity"]
        )
        if reason := made_for.incompatibility(model):
            raise KvpopError(
                f"This calibration is for {made_for}, not for {model}: {reason}. Run `kvpop calibrate` for this model."
            )

    def save(self, path: Path) -> None:
        tensors = {
            "mean": torch.view_as_real(self.mean),
            "magnitude": self.magnitude,
            "frequencies": self.frequencies,
        }
        with atomic_path(path) as draft:
            write_tensors(
                draft, tensors, self.origin | {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
            )

    @classmethod
    def load(cls, path: Path) -> "QueryStatistics":
        tensors, header = read_tensors(path, "Make it with `kvpop calibrate`.")
        check_format(path, header, FORMAT, FORMAT_VERSION)
        return cls(
            torch.view_as_complex(tensors["mean"]), tensors["magnitude"], tensors["frequencies"], header
        )


def bands(vectors: Tensor, count: int) -> Tensor:
    """The first `count` RoPE bands of `[..., D]` as complex numbers. transformers pairs i with i + count."""
    return torch.complex(vectors[..., :count].float(), vectors[..., count : 2 * count].float())


class TriAttention(RoundPolicy):
    def __init__(self, calibration: Path, interval: int | None = None) -> None:
        super().__init__(interval)
        self.calibration = QueryStatistics.load(calibration)
        # A check makes the host wait for the device, so a layer's frequencies have only one.
        self._checked: dict[int, Rope | None] = {}

    def describe(self) -> dict[str, Any]:
        statistics = {
            "mean": torch.view_as_real(self.calibration.mean),
            "magnitude": self.calibration.magnitude,
        }
        return super().describe() | statistics

    def check_model(self, model: ModelIdentity) -> None:
        self.calibration.check(model)

    def rate(self, held: CachedTokens) -> Tensor:
        layer = held.rule.layer
        device = held.keys.device
        heads = held.keys.shape[1]
        own = slice(held.keys.shape[-1] // 2)
        frequencies = self.calibration.frequencies[layer, own]
        rope = held.layer_attention.rope
        if self._checked.get(layer) is not rope:
            self._check_frequencies(frequencies, rope)
            self._checked[layer] = rope
        mean = self.calibration.mean[layer, :, own].to(device, non_blocking=True).unflatten(0, (heads, -1))
        magnitude = (
            self.calibration.magnitude[layer, :, own].to(device, non_blocking=True).unflatten(0, (heads, -1))
        )
        steps = held.now[..., None] + 2.0 ** torch.arange(_DISTANCES, dtype=torch.float64, device=device)
        angles = steps[..., None] * frequencies.to(device, non_blocking=True)
        rotation = torch.polar(torch.ones_like(angles), angles).mean(-2).to(mean.dtype)
        keys = bands(held.unwrapped_keys(), mean.shape[-1]).mT
        scores = ((mean * rotation) @ keys.conj()).real + (magnitude - mean.abs()) @ keys.abs()
        spread, centre = torch.std_mean(scores, dim=-1, keepdim=True)
        return ((scores - centre) / spread.clamp(min=1e-6)).amax(2)

    def _check_frequencies(self, ours: Tensor, rope: Rope | None) -> None:
        """The scores are worked out for these, so not even allow_other_weights excuses others."""
        if rope and not (
            ours.shape == rope.frequencies.shape and ours.allclose(rope.frequencies.cpu(), 0.01, 1e-7)
        ):
            raise KvpopError(
                "This calibration is for other RoPE settings. Run `kvpop calibrate` for this model."
            )
