"""Pages of bytes, and typed views of them."""

import psutil
import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.kernels import EMPTY, PageSpec


class Pool:
    """`pages` is uint8 `[pages, at least spec.nbytes]`. They may be a server's, and they may be dirty."""

    def __init__(self, spec: PageSpec, pages: Tensor) -> None:
        self.spec = spec
        self.pages = pages

    @classmethod
    def blank(cls, spec: PageSpec, count: int, device: torch.device) -> "Pool":
        """Allocate `count` pages that hold no token."""
        on_cuda = device.type == "cuda"
        device_bytes = torch.cuda.mem_get_info(device)[1] if on_cuda else psutil.virtual_memory().total
        too_large = f"At this budget a sequence takes {spec.nbytes:,} bytes, and {count} of them do not fit"
        fix = "Lower the budget or the batch size."
        if count * spec.nbytes > device_bytes:
            raise KvpopError(f"{too_large} the {device_bytes:,} bytes of {device}. {fix}")
        try:
            pool = cls(spec, torch.empty(count, spec.nbytes, dtype=torch.uint8, device=device))
        except torch.OutOfMemoryError:
            # Programs catch this one, to try a smaller batch.
            raise
        except RuntimeError as error:
            raise KvpopError(f"{too_large} the memory that this process may have. {fix}") from error
        pool.clear()
        return pool

    def clear(self) -> None:
        self.pages.zero_()
        self.view("positions").fill_(EMPTY)

    def view(self, name: str) -> Tensor:
        """Return one field of every page, as `[pages, rows, ...]`."""
        return self.spec.regions[name].view(self.pages)

    def heads(self, name: str, index: int) -> list[Tensor]:
        """Return a slot field for each head of the spec's layer `index`, as views `[pages, rows, ...]`."""
        return self.spec.layers[index].head_views(self.pages, name)

    def read(self, name: str, page: Tensor, rows: Tensor) -> Tensor:
        """Return a copy of `view(name)[page, rows]`, in a way that `torch.compile` can trace."""
        return self.spec.regions[name].read(self.pages, page, rows)

    def write(self, name: str, page: Tensor, rows: Tensor, data: Tensor) -> None:
        """Set `view(name)[page, rows]`, in a way that `torch.compile` can trace."""
        self.spec.regions[name].write(self.pages, page, rows, data.to(self.pages.device))
