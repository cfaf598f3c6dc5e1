"""The mLSTM cell (Beck et al., arXiv 2405.04517), one step at a time and in chunks.

Queries and keys are `[..., T, Dk]`, values `[..., T, Dv]`, and the gates' pre-activations `[..., T]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_CHUNK = 32
# Chunks of one segment are combined by a chunks x chunks matrix, so segments bound its size.
_SEGMENT = 4096
_EPSILON = 1e-6
# Weights below exp(-60) change nothing, and would turn into denormals, which CPUs multiply slowly.
_FLOOR = -60.0


class Memory(NamedTuple):
    """`matrix` `[..., Dk, Dv + 1]`, whose last column is the normaliser, scaled by `exp(-log_scale)` `[...]`."""

    matrix: Tensor
    log_scale: Tensor

    @classmethod
    def empty(
        cls, heads: tuple[int, ...], key_width: int, value_width: int, device: torch.device
    ) -> "Memory":
        return cls(
            torch.zeros(*heads, key_width, value_width + 1, device=device), torch.zeros(heads, device=device)
        )


def mlstm_step(
    queries: Tensor, keys: Tensor, values: Tensor, input_gate: Tensor, forget_gate: Tensor, memory: Memory
) -> tuple[Tensor, Memory]:
    """Write one token (T = 1), then read."""
    kept = functional.logsigmoid(forget_gate) + memory.log_scale[..., None]
    log_scale = torch.maximum(kept, input_gate)
    written = keys.mT * (input_gate - log_scale).exp()[..., None]
    matrix = (memory.matrix * (kept - log_scale).exp()[..., None]).addcmul_(written, _with_ones(values))
    read = (queries * queries.shape[-1] ** -0.5) @ matrix
    return _normalise(read, log_scale), Memory(matrix, log_scale[..., 0])


def mlstm_chunkwise(
    queries: Tensor, keys: Tensor, values: Tensor, input_gate: Tensor, forget_gate: Tensor, memory: Memory
) -> tuple[Tensor, Memory]:
    """The same numbers as `mlstm_step` over T tokens, with no loop over tokens or chunks."""
    length = keys.shape[-2]
    spare = -length % _CHUNK
    vectors = [queries * queries.shape[-1] ** -0.5, keys, _with_ones(values)]
    vectors = [functional.pad(x, (0, 0, 0, spare)).unflatten(-2, (-1, _CHUNK)) for x in vectors]
    # Padding writes nothing and forgets nothing.
    gates = [
        functional.pad(input_gate, (0, spare), value=-1e30).unflatten(-1, (-1, _CHUNK)),
        functional.pad(functional.logsigmoid(forget_gate), (0, spare)).unflatten(-1, (-1, _CHUNK)),
    ]
    chunks = _SEGMENT // _CHUNK
    outputs = []
    for parts in zip(
        *(x.split(chunks, -3) for x in vectors), *(x.split(chunks, -2) for x in gates), strict=True
    ):
        output, memory = _segment(memory, *parts)
        outputs.append(output.flatten(-3, -2))
    return torch.cat(outputs, dim=-2)[..., :length, :], memory


def _segment(
    memory: Memory, queries: Tensor, keys: Tensor, values: Tensor, log_input: Tensor, log_forget: Tensor
) -> tuple[Tensor, Memory]:
    """Vectors are `[..., chunks, chunk, D]` and gates `[..., chunks, chunk]`."""
    forgotten = log_forget.cumsum(-1)
    # Token s weighs exp(forgotten[t] + strength[s]) at token t of its chunk.
    strength = log_input - forgotten
    peak = strength.detach().cummax(-1).values

    # Each chunk's own memory, then the running memory at every chunk boundary.
    own = (keys * _exp(strength - peak[..., -1:])[..., None]).mT @ values
    sources = torch.cat([memory.matrix.unsqueeze(-3), own], dim=-3)
    elapsed = functional.pad(forgotten[..., -1].double().cumsum(-1), (1, 0))
    source_strength = (
        torch.cat([memory.log_scale[..., None], peak[..., -1] + forgotten[..., -1]], -1) - elapsed
    )
    source_peak = source_strength.detach().cummax(-1).values
    carry = _exp((source_strength[..., None, :] - source_peak[..., None]).to(keys.dtype)).tril()
    matrices = (carry @ sources.flatten(-2)).unflatten(-1, sources.shape[-2:])
    log_scales = (source_peak + elapsed).to(keys.dtype)

    before = log_scales[..., :-1, None]
    peak = torch.maximum(peak, before.detach())
    within = (queries @ keys.mT * _exp(strength[..., None, :] - peak[..., None])).tril()
    read = within @ values + (queries * _exp(before - peak)[..., None]) @ matrices[..., :-1, :, :]
    return _normalise(read, forgotten + peak), Memory(matrices[..., -1, :, :], log_scales[..., -1])


def _exp(exponents: Tensor) -> Tensor:
    """Exponents above 0 occur only in the masked half of a matrix; the cap keeps them finite."""
    return exponents.clamp(_FLOOR, 1).exp()


def _with_ones(values: Tensor) -> Tensor:
    return functional.pad(values, (0, 1), value=1.0)


def _normalise(read: Tensor, log_scale: Tensor) -> Tensor:
    least = (-log_scale).clamp(max=-_FLOOR).exp()[..., None]
    return read[..., :-1] / (torch.maximum(read[..., -1:].abs(), least) + _EPSILON)
