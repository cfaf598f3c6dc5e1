"""A chunk that is run again with other queries, for a layer that borrows another's keys and values.

A chunk overwrites the tokens that it evicts, which its earlier queries still saw. So a borrower starts from a copy of
the slots as they were before, and the same kernel evicts and rounds the same tokens at the same queries.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels import PagedLayer, PageSpec, Requests, paged_chunk, paged_step
from kvpop.kernels.paged.requests import PAGE


class Replay(NamedTuple):
    """The arguments of one call of a paged kernel, but for its query. `layer` has a copy of its slots."""

    layer: PagedLayer
    requests: Requests
    keys: Tensor
    values: Tensor
    priorities: Tensor | None
    """None for a step."""
    delay: int

    @classmethod
    def before(
        cls,
        layer: PagedLayer,
        requests: Requests,
        keys: Tensor,
        values: Tensor,
        priorities: Tensor | None = None,
        delay: int = 0,
    ) -> "Replay":
        """Note a call that is about to be made."""
        spec = PageSpec([layer.slots], {})
        (slots,) = spec.layers
        table = requests.table.clone()
        table[:, PAGE] = torch.arange(len(table), device=table.device)
        copy = layer._replace(pages=layer.pages.new_empty(len(table), spec.nbytes), slots=slots)
        for name in slots.fields:
            copy.view(name).copy_(layer.view(name)[requests.page])
        return cls(copy, Requests(table, requests.longest), keys, values, priorities, delay)

    def attend(self, query: Tensor, out: Tensor) -> None:
        """Write the requests' tokens of `out`. Both are `[T, Hq, D]`."""
        layer = self.layer._replace(pages=self.layer.pages.clone())
        if self.priorities is None:
            paged_step(layer, self.requests, query, self.keys, self.values, out)
        else:
            paged_chunk(layer, self.requests, query, self.keys, self.values, out, self.priorities, self.delay)
