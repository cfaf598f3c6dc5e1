"""A policy under tensor parallelism, where a rank holds only some of the KV heads."""

from dataclasses import replace

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_gather

from kvpop.policy import Evictor, PolicyState, Tokens
from kvpop.serving.settings import Service


class OwnHeads(Evictor):
    """Shows the policy the new tokens of all heads and keeps this rank's scores, so that any policy shards."""

    def __init__(self, service: Service, rank: int, ranks: int) -> None:
        self._policy = service.policy
        self._heads = service.heads(rank, ranks)
        self.delay = service.policy.delay
        self._copies = max(1, ranks // service.shape.kv_heads)

    def streams(self, layer: int) -> Tensor | None:
        streams = self._policy.streams(layer)
        return None if streams is None else streams[self._heads]

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> Tensor:
        own = torch.stack([torch.stack([each.keys, each.values, *(each.lagged or ())]) for each in layers])
        gathered = tensor_model_parallel_all_gather(own, 3)[:, :, :, :: self._copies]
        whole = []
        for tokens, (keys, values, *lagged) in zip(layers, gathered, strict=True):
            positions = tokens.positions[:, :1].expand(keys.shape[:3])
            older = (lagged[0], lagged[1]) if lagged else None
            whole.append(replace(tokens, keys=keys, values=values, positions=positions, lagged=older))
        return self._policy.prioritize(whole, state)[:, :, self._heads]
