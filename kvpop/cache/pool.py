"""Pages of bytes, and typed views of them."""

import psutil
import torch
from torch import Tensor

from kvpop.cache.layout import Layout
from kvpop.errors import KvpopError
from kvpop.kernels import EMPTY


class Pool:
    """`memory` is uint8 `[pages, at least layout.nbytes]`. It may be a server's, and its pages may be dirty."""

    def __init__(self, layout: Layout, memory: Tensor) -> None:
        self.layout = layout
        self.memory = memory
        self.bounds = {name: layout.bounds(name).to(memory.device) for name in ("keys", "priorities")}

    @classmethod
    def blank(cls, layout: Layout, pages: int, device: torch.device) -> "Pool":
        room = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
        if pages * layout.nbytes > room:
            raise KvpopError(
                f"At this budget a sequence takes {layout.nbytes:,} bytes, and {pages} of them do not fit the "
                f"{room:,} bytes of {device}. Lower the budget or the batch size."
            )
        pool = cls(layout, torch.empty(pages, layout.nbytes, dtype=torch.uint8, device=device))
        pool.clear()
        return pool

    def clear(self) -> None:
        self.memory.zero_()
        self.view("positions").fill_(EMPTY)

    def view(self, name: str) -> Tensor:
        """One field of every page: `[pages, ...]`."""
        return self.layout.fields[name].view(self.memory)

    def heads(self, name: str, index: int) -> list[Tensor]:
        """A slot field for each head of the layout's layer `index`: views of `[pages, slots, ...]`."""
        first = self.layout.first(name, index)
        sizes = self.layout.counts[name][index]
        return list(self.view(name).narrow(1, first, sum(sizes)).split(sizes, 1))

    def read(self, name: str, pages: Tensor, rows: Tensor) -> Tensor:
        return self.layout.fields[name].read(self.memory, pages, rows)

    def write(self, name: str, pages: Tensor, rows: Tensor, data: Tensor) -> None:
        self.layout.fields[name].write(self.memory, pages, rows, data.to(self.memory.device))
