"""One forward pass through the cache."""

from torch import Tensor

from kvpop.cache.state import UNKNOWN_HISTORY, CacheState, checksum


class Call:
    """Attends for each layer in turn, and advances the cache after the last. Call it with gradients off.

    `real` `[b, width]` is False on padding, or None if there is none.
    """

    def __init__(self, state: CacheState, width: int, real: Tensor | None, input_ids: Tensor | None) -> None:
        self.state, self.width, self.real, self.input_ids = state, width, real, input_ids

    def __call__(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        """`query` and the result are `[b, Hq, T, D]`, `keys` and `values` `[b, H, T, D]`, `hidden` `[b, T, C]`."""
        dtype, layers = query.dtype, self.state.layers
        # Autocast may have been switched since the storage took its dtype.
        if layer < len(layers) and layers[layer].keys.dtype != dtype:
            query, keys, values = (tensor.to(layers[layer].keys.dtype) for tensor in (query, keys, values))
        output = self._attend(layer, query, keys, values, hidden, scale)
        if layer == len(self.state.rules) - 1:
            self._finish()
            self.state.in_call = False
        return output.to(dtype)

    def _attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, scale: float
    ) -> Tensor:
        raise NotImplementedError

    def _finish(self) -> None:
        rows = self.state.rows
        if self.input_ids is None:
            rows.checksums.fill_(UNKNOWN_HISTORY)
        else:
            added = checksum(self.input_ids.to(rows.columns.device), rows.columns[:, None])
            rows.checksums.add_(added * (rows.checksums != UNKNOWN_HISTORY))
        rows.lengths.add_(self.width if self.real is None else self.real.sum(1))
        rows.columns.add_(self.width)
