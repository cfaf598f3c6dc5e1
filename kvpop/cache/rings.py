"""Where the newest tokens of a page lie, for all heads of many layers at once."""

from itertools import accumulate, chain

import torch
from torch import Tensor

from kvpop.cache.pool import Pool
from kvpop.kernels import PageSpec


class Rings:
    """Layers may differ in their count of heads, so each table has one entry a head, layer after layer."""

    def __init__(self, spec: PageSpec, device: torch.device) -> None:
        def table(rows: list[list[int]]) -> Tensor:
            return torch.tensor(list(chain(*rows)), dtype=torch.int32, device=device)

        self._counts = [len(slots.sizes) for slots in spec.layers]
        self._starts = list(accumulate(self._counts, initial=0))
        self._layers = table([[index] * count for index, count in enumerate(self._counts)])
        self._heads = table([list(range(count)) for count in self._counts])
        self._windows = table([[slots.window] * len(slots.sizes) for slots in spec.layers])
        # Values lie as keys do, and positions as priorities.
        self.first_rows = {name: table(spec.first_rows(name)) for name in ("keys", "priorities")}

    def by_head(self, priorities: Tensor) -> Tensor:
        """Arrange all layers' `[layers, R, H, n]` as `[heads, R, n]`, without the heads that a layer lacks."""
        return priorities[self._layers.to(priorities.device), :, self._heads.to(priorities.device)]

    def rows(self, name: str, indices: slice, positions: Tensor) -> Tensor:
        """Return a field's rows `[heads, R, n]` in the layers at `indices`, for the tokens at `positions` `[R, n]`."""
        heads = slice(self._starts[indices.start], self._starts[indices.stop])
        return self.first_rows[name][heads, None, None] + positions % self._windows[heads, None, None]

    def vectors(self, pool: Pool, name: str, indices: slice, page: Tensor, positions: Tensor) -> list[Tensor]:
        """Return the `keys` or `values` at `positions` `[R, n]`: `[R, H, n, D]` for each layer at `indices`."""
        page = page[:, None]
        rows = self.rows("keys", indices, positions)
        counts = self._counts[indices]
        if name in pool.spec.regions:
            layers = list(pool.read(name, page, rows).split(counts))
        else:
            # Rows of several widths take a read for each layer.
            first_rows = self.first_rows["keys"]
            layers = [
                pool.spec.layers[index]
                .region(name)
                .read(pool.pages, page, own - first_rows[self._starts[index]])
                for index, own in enumerate(rows.split(counts), indices.start)
            ]
        return [vectors.transpose(0, 1) for vectors in layers]
