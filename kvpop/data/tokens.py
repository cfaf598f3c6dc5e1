"""Tokenizing a long text a block at a time, with the result of tokenizing it whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from kvpop.data.readers import BLOCK

# No token, and no rule that chooses one, reaches further than this from the end of a word.
_REACH = 1024
_END_OF_WORD = re.compile(r"(?<=\w)(?=\W)")
_CUTS_TRIED = 8


def tokenize(tokenizer: Any, texts: list[str]) -> list[np.ndarray]:
    # verbose=False: text beyond the model's context is expected here, and is cut afterwards.
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [np.array(tokens, dtype=np.int32) for tokens in encoded["input_ids"]]


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def tokenize_blocks(tokenizer: Any, blocks: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield runs of tokens. Each is tokenized after some of the text before it, since a text's start may be marked."""
    context = ""
    context_tokens = 0
    pending = ""
    for block in blocks:
        pending += block
        if cut := _clean_cut(tokenizer, pending):
            yield tokenize(tokenizer, [context + pending[:cut]])[0][context_tokens:]
            context = pending[cut - _REACH : cut]
            pending = pending[cut:]
            context_tokens = len(tokenize(tokenizer, [context])[0])
    yield tokenize(tokenizer, [context + pending])[0][context_tokens:]


def _clean_cut(tokenizer: Any, text: str) -> int | None:
    """Find a place near the end of `text` at which what follows changes no token of what went before."""
    ends = _END_OF_WORD.finditer(text, max(_REACH, len(text) - 4 * _REACH), len(text) - _REACH)
    for cut in (end.start() for end in islice(ends, _CUTS_TRIED)):
        alone, followed = tokenize(tokenizer, [text[cut - _REACH : cut], text[cut - _REACH : cut + _REACH]])
        if np.array_equal(alone, followed[: len(alone)]):
            return cut
    return None
