"""The cache of a policy that scores all it holds: when full, it frees `interval` slots at once."""

from typing import cast

import torch
from torch import Tensor

from kvpop.cache.chunk import Chunk, Run
from kvpop.policy import Held, RoundPolicy

# Bounds the attention weights that exist at once while they are summed.
_QUERIES_AT_ONCE = 128


class RoundsChunk(Chunk):
    """Plays the rounds through to find each token's lifetime. A slot's priority is the attention it has received."""

    def _score(self, runs: list[Run]) -> None:
        """Tokens are rated at each round, not as they arrive."""

    def _lifetimes(self, run: Run) -> tuple[Tensor, Tensor]:
        policy, positions = cast(RoundPolicy, self.state.policy), run.slots.positions
        total = positions.shape[-1]
        queries = self._recent_queries(run, policy.queries)
        index = torch.arange(total, device=positions.device).expand_as(positions)
        ends = torch.full_like(positions, total)
        arrived = total - run.query.shape[2]
        alive = index[..., :arrived]
        while arrived < total:
            if alive.shape[-1] == run.rule.slots:
                held = _held(run, alive, queries, arrived, policy.queries)
                freed = min(policy.freed, run.rule.slots - run.rule.window + 1 - run.protected)
                order = held.bounded(policy.rate(held)).argsort(dim=-1, stable=True)
                ends.scatter_(-1, alive.gather(-1, order[..., :freed]), arrived)
                alive = alive.gather(-1, order[..., freed:].sort(-1).values)
            count = min(run.rule.slots - alive.shape[-1], total - arrived, _QUERIES_AT_ONCE)
            alive = torch.cat([alive, index[..., arrived : arrived + count]], dim=-1)
            arrived += count
            if policy.sums_attention:
                received = _held(run, alive, queries, arrived, count).attention().mean(2).sum(2)
                run.slots.priorities.scatter_add_(-1, alive, received.double())
        # A token past a sliding layer's horizon is out of sight at once, but holds its slot until a round.
        return torch.minimum(ends, run.rule.unevicted(positions)), ends == total

    def _recent_queries(self, run: Run, count: int) -> Tensor:
        """This call's queries after the `count` before them, which are then replaced in the policy's state."""
        if not count:
            return run.query
        stored = self.state.memory["queries"][run.rule.layer, run.rows]
        queries = torch.cat([stored.to(run.query), run.query], dim=2)
        stored.copy_(queries[:, :, -count:])
        return queries


def _held(run: Run, alive: Tensor, queries: Tensor, arrived: int, count: int) -> Held:
    """The tokens at the indices `alive`, with the `count` queries before index `arrived`."""
    to_come = run.slots.positions.shape[-1] - arrived
    now = int(run.new.positions[0, 0, -1]) + 1 - to_come
    stop = queries.shape[2] - to_come
    keys, values, received, positions = run.slots.take(alive)
    recent = queries[:, :, stop - min(count, now) : stop]
    return Held(run.rule, run.protected, now, keys, values, positions, received, recent, run.scale)
