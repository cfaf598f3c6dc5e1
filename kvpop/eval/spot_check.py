"""Whether stored rows that do not record their whole model are of the model in hand."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kvpop.eval.jobs import Item
from kvpop.eval.rows import Row
from kvpop.eval.sections import Section
from kvpop.eval.worker import Worker
from kvpop.hf.completion import complete

_ROWS = 4
_TOKENS = 32
_KL_TOLERANCE = 1e-3


class Doubtful(NamedTuple):
    section: Section
    item: Item
    row: Row


def come_out_again(doubtful: Sequence[Doubtful], worker: Worker) -> bool:
    """Compute a few of each task's rows again, and say whether all agree. Of replies, only the dense model's."""
    checkable = [each for each in doubtful if each.section.sampling is None or each.item.arm.limits is None]
    chosen = []
    for section in dict.fromkeys(each.section for each in checkable):
        own = [each for each in checkable if each.section is section]
        chosen += own[:: math.ceil(len(own) / _ROWS)]
    return bool(chosen) and all(_comes_out_again(each, worker) for each in chosen)


def _comes_out_again(doubtful: Doubtful, worker: Worker) -> bool:
    section, item, row = doubtful
    if section.sampling is None:
        ((_, outcome),) = worker.run(section.jobs([item], 1))
        return math.isclose(outcome["score"], row.score, rel_tol=_KL_TOLERANCE, abs_tol=1e-7)
    opening = replace(section.sampling, max_new_tokens=min(_TOKENS, section.sampling.max_new_tokens))
    (reply,) = complete(worker.model, worker.tokenizer, [item.tokens], opening, [item.sampling_seed])
    if reply.truncated and opening != section.sampling:
        # The cut may fall inside a character.
        return (row.text or "").startswith(reply.text.rstrip("\ufffd"))
    return reply.text == row.text
