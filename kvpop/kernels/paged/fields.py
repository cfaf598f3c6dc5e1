"""Reading and writing a few rows of one field of some pages.

Under `torch.compile` these are operators, because a traced view of the pages would be a copy of them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.kernels.paged.arguments import typed_view


class Field(NamedTuple):
    """A tensor that every page has, from byte `offset` on. Its rows are its first axis."""

    offset: int
    shape: list[int]
    dtype: torch.dtype

    def view(self, memory: Tensor) -> Tensor:
        """`[pages, *shape]`."""
        return typed_view(memory, *self)

    def read(self, memory: Tensor, pages: Tensor, rows: Tensor) -> Tensor:
        """A copy of `rows` of `pages`, which broadcast against each other."""
        return (_read_operator if torch.compiler.is_compiling() else _read)(memory, *self, pages, rows)

    def write(self, memory: Tensor, pages: Tensor, rows: Tensor, data: Tensor) -> None:
        (_write_operator if torch.compiler.is_compiling() else _write)(memory, *self, pages, rows, data)


def _read(
    memory: Tensor, offset: int, shape: list[int], dtype: torch.dtype, pages: Tensor, rows: Tensor
) -> Tensor:
    return typed_view(memory, offset, shape, dtype)[pages, rows].contiguous()


def _write(
    memory: Tensor,
    offset: int,
    shape: list[int],
    dtype: torch.dtype,
    pages: Tensor,
    rows: Tensor,
    data: Tensor,
) -> None:
    typed_view(memory, offset, shape, dtype)[pages, rows] = data


def _read_shape(
    memory: Tensor, offset: int, shape: list[int], dtype: torch.dtype, pages: Tensor, rows: Tensor
) -> Tensor:
    return memory.new_empty(*torch.broadcast_shapes(pages.shape, rows.shape), *shape[1:], dtype=dtype)


_read_operator = torch.library.custom_op("kvpop::read_pages", _read, mutates_args=())
_read_operator.register_fake(_read_shape)
_write_operator = torch.library.custom_op("kvpop::write_pages", _write, mutates_args=("memory",))
