"""Tokenizing a long text a block at a time, with the result of tokenizing it whole."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from kvpop.data.readers import BLOCK

# Characters that are tokenized again with the next block. No rule that chooses a token reaches over half of them.
_OVERLAP = 4096
# In a run such as "aaaa", tokens agree only if they start in step. None is longer than this.
_STARTS_TRIED = 256


def tokenize(tokenizer: Any, texts: list[str]) -> list[np.ndarray]:
    # verbose=False: text beyond the model's context is expected here, and is cut afterwards.
    encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
    return [np.array(tokens, dtype=np.int32) for tokens in encoded["input_ids"]]


def blocks_of(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def tokenize_blocks(tokenizer: Any, blocks: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield runs of tokens. Blocks overlap, since a text's start may be marked, and its last tokens may yet change."""
    text = ""
    yielded = 0  # of the tokens of `text`
    enough = _OVERLAP + _STARTS_TRIED
    for block in blocks:
        text += block
        if len(text) < enough:
            continue
        (tokens,) = tokenize(tokenizer, [text])
        overlap = _overlap(tokenizer, text, tokens[yielded:])
        if overlap is None:
            # Doubling keeps the work linear.
            enough = 2 * len(text)
            continue
        text, settled, unsettled = overlap
        yield tokens[yielded:-unsettled]
        yielded = settled
        enough = _OVERLAP + _STARTS_TRIED
    yield tokenize(tokenizer, [text])[0][yielded:]


def _overlap(tokenizer: Any, text: str, tokens: np.ndarray) -> tuple[str, int, int] | None:
    """Find an end of `text` whose later tokens are the last of `tokens`. Return it, and the sizes of its halves."""
    for length in range(_OVERLAP, _OVERLAP + _STARTS_TRIED):
        end = text[-length:]
        own, shortened = tokenize(tokenizer, [end, end[:-1]])
        half = len(own) // 2
        later = own[half:]
        is_settled = half > 0 and np.array_equal(own[:half], shortened[:half])
        if is_settled and np.array_equal(later, tokens[-len(later) :]):
            return end, half, len(later)
    return None
