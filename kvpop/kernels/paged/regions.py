"""Viewing one part of every page, and reading or writing a few of its rows.

Under `torch.compile` the last two are operators, because a traced view of the pages would be a copy of them all.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Region(NamedTuple):
    """A tensor that every page has, from byte `offset` on. Its rows are its first axis."""

    offset: int
    shape: list[int]
    dtype: torch.dtype

    def view(self, pages: Tensor) -> Tensor:
        """Return it in all of the uint8 `pages` `[pages, bytes]`, as `[pages, *shape]`."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        return pages[:, self.offset : self.offset + nbytes].view(self.dtype).unflatten(1, self.shape)

    def read(self, pages: Tensor, page: Tensor, rows: Tensor) -> Tensor:
        """Return a copy of `view(pages)[page, rows]`."""
        read = _read_operator if torch.compiler.is_compiling() else _read
        return read(pages, self.offset, self.shape, self.dtype, page, rows)

    def write(self, pages: Tensor, page: Tensor, rows: Tensor, data: Tensor) -> None:
        """Set `view(pages)[page, rows]` to `data`."""
        write = _write_operator if torch.compiler.is_compiling() else _write
        write(pages, self.offset, self.shape, self.dtype, page, rows, data)


def _read(
    pages: Tensor, offset: int, shape: list[int], dtype: torch.dtype, page: Tensor, rows: Tensor
) -> Tensor:
    return Region(offset, shape, dtype).view(pages)[page, rows].contiguous()


def _write(
    pages: Tensor, offset: int, shape: list[int], dtype: torch.dtype, page: Tensor, rows: Tensor, data: Tensor
) -> None:
    Region(offset, shape, dtype).view(pages)[page, rows] = data


def _read_shape(
    pages: Tensor, offset: int, shape: list[int], dtype: torch.dtype, page: Tensor, rows: Tensor
) -> Tensor:
    return pages.new_empty(*torch.broadcast_shapes(page.shape, rows.shape), *shape[1:], dtype=dtype)


_read_operator = torch.library.custom_op("kvpop::read_pages", _read, mutates_args=())
_read_operator.register_fake(_read_shape)
_write_operator = torch.library.custom_op("kvpop::write_pages", _write, mutates_args=("pages",))
