"""Tokens as the pieces of text that they stand for."""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

_LONGEST_CHARACTER = 4


def token_texts(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[int]) -> list[str]:
    """One string a token. A character of several tokens goes to the last, and the others are empty."""
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    texts = []
    before = 0
    start = 0
    for end in range(1, len(tokens) + 1):
        # Decoded after the piece before it, because some tokenizers drop a leading space.
        text = decode(tokens[before:end])[len(decode(tokens[before:start])) :]
        if text.endswith("\ufffd") and end - start < _LONGEST_CHARACTER and end < len(tokens):
            texts.append("")
        else:
            texts.append(text)
            before = start
            start = end
    return texts
