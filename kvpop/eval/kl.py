"""The `kl` task: teacher-forced divergence from the dense model, through the real cache."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.hf.cache import FixedCache
from kvpop.hf.configs import shape_of
from kvpop.hf.divergence import divergence
from kvpop.hf.head import OutputHead
from kvpop.hf.overflow import check_finite
from kvpop.hf.routing import routed, routing_arguments
from kvpop.kernels import Attention
from kvpop.policy import LayerRule
from kvpop.scorers.target import attention_target

_TARGET_EPSILON = 1e-6


class TeacherForcing:
    """One document, and what the dense model makes of it. Build it while nothing is attached."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, tokens: list[int], oracle_window: int | None = None) -> None:
        self.model = model
        self.input_ids = torch.tensor([tokens], device=model.device)
        # Detached, it keeps the dense weights even while an export's own are swapped in.
        self._head = OutputHead._make(
            part.detach() if isinstance(part, Tensor) else part for part in OutputHead.of(model)
        )
        self._dense = model.get_decoder()(self.input_ids, use_cache=False).last_hidden_state[0]
        self.targets = None if oracle_window is None else self._targets(oracle_window)

    @torch.no_grad()
    def compare(self, cache: FixedCache, start: int) -> tuple[float, float]:
        """Return the mean KL and top-1 agreement from position `start` on."""
        hidden = self.model.get_decoder()(self.input_ids, **cache.as_argument()).last_hidden_state[0]
        kl, top1 = divergence(self._dense[start:], self._head, hidden[start:], OutputHead.of(self.model))
        check_finite(kl, self.model.dtype)
        return kl.mean().item(), top1.mean().item()

    def _targets(self, window: int) -> list[Tensor]:
        """Compute each layer's future attention, which the oracle is told."""
        length = self.input_ids.shape[1]
        sliding_windows = shape_of(self.model.config).sliding_windows
        positions = torch.arange(length, device=self.model.device)[None]
        targets: list[Tensor] = []

        def attend(
            layer: int,
            query: Tensor,
            keys: Tensor,
            values: Tensor,
            hidden: Tensor | None,
            attention: Attention,
        ) -> Tensor:
            rule = LayerRule(layer, length, window, sliding_windows[layer])
            output, lse = rule.attend_densely(query, keys, values, attention)
            target = attention_target(query, keys, lse, attention, rule, _TARGET_EPSILON).overall
            if hidden is None:
                targets[layer] = targets[layer].maximum(target.to(targets[layer].device))
            else:
                targets.append(target)
            return output

        with routed(self.model):
            self.model.get_decoder()(self.input_ids, use_cache=False, **routing_arguments(attend, positions))
        return targets
