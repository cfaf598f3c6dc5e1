"""Fitting whole documents into rows."""

from bisect import bisect_left, insort

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> list[list[int]]:
    """Rows of indices into `lengths`, each summing to at most `capacity`, by best-fit decreasing."""
    rows: list[list[int]] = []
    # Rows are filed under their free space, so a search covers at most `capacity` values.
    rows_with_space: dict[int, list[list[int]]] = {}
    spaces: list[int] = []
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        tightest = bisect_left(spaces, length)
        if tightest < len(spaces):
            space = spaces[tightest]
            row = rows_with_space[space].pop()
            if not rows_with_space[space]:
                del rows_with_space[space], spaces[tightest]
        else:
            space = capacity
            row = []
            rows.append(row)
        row.append(index)
        left = space - length
        if left not in rows_with_space:
            insort(spaces, left)
        rows_with_space.setdefault(left, []).append(row)
    return rows
