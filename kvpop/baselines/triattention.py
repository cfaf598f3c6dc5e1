"""TriAttention: the attention that a key can expect from a model's typical query, at distances to come."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_format
from kvpop.policy import Held, RoundPolicy

FORMAT, FORMAT_VERSION = "kvpop-calibration", 1
_DISTANCES = 17  # 1, 2, 4 ... 65,536


@dataclass
class QueryStatistics:
    """Of each query head's RoPE bands before rotation, `[layers, Hq, bands]`; `frequencies` is `[layers, bands]`."""

    mean: Tensor
    """Complex."""
    magnitude: Tensor
    frequencies: Tensor
    model: str
    fingerprint: str

    def check(self, model: str, fingerprint: str | None) -> None:
        if fingerprint not in (None, self.fingerprint):
            raise KvpopError(
                f"This calibration is for {self.model} (fingerprint {self.fingerprint}), not for {model} "
                f"({fingerprint}). Run `kvpop calibrate` for this model."
            )

    def save(self, path: Path) -> None:
        tensors = {
            "mean": torch.view_as_real(self.mean),
            "magnitude": self.magnitude,
            "frequencies": self.frequencies,
        }
        header = {"format": FORMAT, "format_version": str(FORMAT_VERSION)}
        with atomic_path(path) as draft:
            save_file(tensors, draft, header | {"model": self.model, "fingerprint": self.fingerprint})

    @classmethod
    def load(cls, path: Path) -> "QueryStatistics":
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata()
                check_format(path, header, FORMAT, FORMAT_VERSION)
                mean, *rest = (file.get_tensor(name) for name in ("mean", "magnitude", "frequencies"))
        except (OSError, SafetensorError) as error:
            raise KvpopError(f"{path} is missing or truncated. Make it with `kvpop calibrate`.") from error
        return cls(torch.view_as_complex(mean), rest[0], rest[1], header["model"], header["fingerprint"])


def bands(vectors: Tensor, count: int) -> Tensor:
    """The first `count` RoPE bands of `[..., D]` as complex numbers. transformers pairs i with i + count."""
    return torch.complex(vectors[..., :count].float(), vectors[..., count : 2 * count].float())


class TriAttention(RoundPolicy):
    def __init__(self, calibration: Path, interval: int | None = None) -> None:
        super().__init__(interval)
        self.calibration = QueryStatistics.load(calibration)

    @property
    def identity(self) -> str:
        return f"TriAttention(interval={self.freed}, mean magnitude {self.calibration.magnitude.mean():.8g})"

    def check_model(self, name: str, fingerprint: str | None) -> None:
        self.calibration.check(name, fingerprint)

    def rate(self, held: Held) -> Tensor:
        layer, device, heads = held.rule.layer, held.keys.device, held.keys.shape[1]
        mean = self.calibration.mean[layer].to(device).unflatten(0, (heads, -1))
        magnitude = self.calibration.magnitude[layer].to(device).unflatten(0, (heads, -1))
        steps = held.now[..., None] + 2.0 ** torch.arange(_DISTANCES, dtype=torch.float64, device=device)
        angles = steps[..., None] * self.calibration.frequencies[layer].to(device)
        rotation = torch.polar(torch.ones_like(angles), angles).mean(-2).to(mean.dtype)
        keys = bands(held.unwrapped_keys(), mean.shape[-1]).mT
        scores = ((mean * rotation) @ keys.conj()).real + (magnitude - mean.abs()) @ keys.abs()
        spread, centre = torch.std_mean(scores, dim=-1, keepdim=True)
        return ((scores - centre) / spread.clamp(min=1e-6)).amax(2)
