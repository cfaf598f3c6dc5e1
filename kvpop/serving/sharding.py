"""A policy under tensor parallelism, where a rank holds only some of the KV heads."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather

from kvpop.policy import Evictor, FlatTokens, PolicyState, Tokens
from kvpop.policy.padding import stacked_scores
from kvpop.serving.settings import Service


class OwnHeads(Evictor):
    """Shows the policy the new tokens of all heads and keeps this rank's scores, so that any policy shards."""

    def __init__(self, service: Service, rank: int, ranks: int) -> None:
        self._policy = service.policy
        self._heads = service.heads(rank, ranks)
        self._counts = [layer.kv_heads for layer in service.shape.heads]
        self._ranks = ranks
        self.delay = service.policy.delay
        self.eviction = service.policy.eviction
        self.reads_hidden = service.policy.reads_hidden
        self.is_tokenwise = service.policy.is_tokenwise

    def has_kernels(self, device: torch.device) -> bool:
        """Every rank has the hidden state whole, so a policy that reads nothing else needs no other's tokens."""
        return not self._policy.reads_vectors and self._policy.has_kernels(device)

    def prioritize_flat(self, tokens: FlatTokens) -> Tensor:
        return self._policy.prioritize_flat(tokens)[self._heads[tokens.layer]]

    def streams(self, layer: int) -> Tensor | None:
        streams = self._policy.streams(layer)
        return None if streams is None else streams[self._heads[layer]]

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> Tensor:
        alike = defaultdict(list)
        for tokens in layers:
            alike[self._counts[tokens.layer], tokens.keys.shape].append(tokens)
        whole = [tokens for group in alike.values() for tokens in self._gathered(group)]
        scores = self._policy.prioritize(sorted(whole, key=lambda tokens: tokens.layer), state)
        if len(alike) == 1:
            return scores[:, :, self._heads[layers[0].layer]]
        return stacked_scores(
            [each[:, self._heads[tokens.layer]] for each, tokens in zip(scores, layers, strict=True)]
        )

    def _gathered(self, layers: list[Tokens]) -> Iterator[Tokens]:
        """Yield the tokens of all heads, for layers of one shape."""
        copies = max(1, self._ranks // self._counts[layers[0].layer])
        own = torch.stack([torch.stack([each.keys, each.values, *(each.lagged or ())]) for each in layers])
        gathered = tensor_model_parallel_all_gather(own, 3)[:, :, :, ::copies]
        for tokens, (keys, values, *lagged) in zip(layers, gathered, strict=True):
            positions = tokens.positions[:, :1].expand(keys.shape[:3])
            older = (lagged[0], lagged[1]) if lagged else None
            yield replace(tokens, keys=keys, values=values, positions=positions, lagged=older)
