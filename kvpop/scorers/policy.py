"""Trained scorers as a policy for the cache."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.policy import Budget, Evictor, FlatTokens, ModelShape, PolicyState, Tokens
from kvpop.scorers.base import Scorer, ScorerInputs


class ScorerPolicy(Evictor):
    """Runs `scorer` over all the layers it is given at once. `defaults` is the budget it was trained at."""

    def __init__(self, scorer: Scorer, defaults: Budget) -> None:
        self.scorer = scorer
        self.delay = scorer.config.delay
        self.eviction = scorer.eviction
        self.reads_hidden = scorer.reads_hidden
        self.reads_vectors = scorer.reads_vectors
        self.is_tokenwise = scorer.config.kind != "mlstm"
        self.budget = defaults.slots
        self.sinks = defaults.sinks
        self.window = defaults.window
        self.protect_prompt = defaults.plain_protection
        self.allocation = defaults.allocation

    def describe(self) -> dict[str, Any]:
        config = self.scorer.config
        return {
            "name": f"{config.own or config.kind} scorers",
            "config": config.describe(),
            "code": self.scorer.code,
            "weights": self.scorer.state_dict(),
        }

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        if budget.window <= self.delay:
            raise KvpopError(
                f"These scorers judge a token {self.delay} steps after it arrives, so a window of "
                f"{budget.window} is too short. Use a window of at least {self.delay + 1}."
            )
        spans = budget.decay_spans(budget.head_slots(shape), self.scorer.config.decay_budget)
        self._device = device
        self._spans = spans.to(device)
        if any(weight.device != self._spans.device for weight in self.scorer.parameters()):
            # A copy, since a cache on another device may be running the same scorers.
            self.scorer = copy.deepcopy(self.scorer).to(device)
        one_step = torch.full((1,), self.scorer.config.decay_step, device=device)
        self._rates = self.scorer.aging(slice(None), one_step, self._spans).detach()[:, 0, :, 0]

    def has_kernels(self, device: torch.device) -> bool:
        return self.scorer.fits_kernels and device == self._spans.device

    def prioritize_flat(self, tokens: FlatTokens) -> Tensor:
        # Only now, since it needs Triton.
        from kvpop.scorers.flat import flat_priorities

        return flat_priorities(self.scorer, tokens, self._rates[tokens.layer])

    def new_state(self, batch: int) -> PolicyState:
        return self.scorer.new_state(self.scorer.shape.layers, batch, self._device)

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> Tensor:
        first = layers[0]
        lagged = [tokens.lagged for tokens in layers if tokens.lagged is not None]
        hidden = [tokens.hidden for tokens in layers if tokens.hidden is not None]
        inputs = ScorerInputs(
            layers=slice(first.layer, first.layer + len(layers)),
            keys=self._vectors(tokens.keys for tokens in layers),
            values=self._vectors(tokens.values for tokens in layers),
            lagged=(self._vectors(k for k, _ in lagged), self._vectors(v for _, v in lagged))
            if lagged
            else None,
            hidden=self._stack(hidden) if self.scorer.reads_hidden else None,
            counts=None if first.counts is None else first.counts.to(self._device),
        )
        state.update({name: tensor.to(self._device) for name, tensor in state.items()})
        judged = first.positions[:, :1].to(self._device) - self.delay
        aging = self.scorer.aging(inputs.layers, judged, self._spans[inputs.layers])
        worth = self.scorer.worth(self.scorer(inputs, state))
        return (worth + aging).nan_to_num(nan=torch.finfo(torch.float64).min)

    def _vectors(self, layers: Iterable[Tensor]) -> Tensor:
        return self._stack(map(self.scorer.as_input, layers))

    def _stack(self, tensors: Iterable[Tensor]) -> Tensor:
        first, *rest = tensors
        return (torch.stack([first, *rest]) if rest else first[None]).to(self._device)
