"""A conversation that goes on in one cache."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from kvpop.data import Prompt, render_chat
from kvpop.hf.completion import Completion, encode

_MARK = "\ue000"  # A private-use character, which no template writes or trims.


class Conversation:
    """Only ever appends tokens: rendering the history again could change ones that the cache has seen."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, system: str = "") -> None:
        self.tokenizer = tokenizer
        self.tokens: list[int] = []
        self._opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []

    def ask(self, text: str) -> list[int]:
        """Add a user's turn, and return all tokens so far."""
        turn = {"role": "user", "content": text}
        if not self.tokens:
            self.tokens = encode(self.tokenizer, Prompt("", [*self._opening, turn], None))
            return self.tokens
        # What the template writes after an assistant's words: the end of that turn, then the new one.
        exchange = [{"role": "user", "content": "."}, {"role": "assistant", "content": _MARK}, turn]
        tail = render_chat(self.tokenizer, exchange, add_generation_prompt=True).partition(_MARK)[2]
        self.tokens += self.tokenizer(tail, add_special_tokens=False, verbose=False)["input_ids"]
        return self.tokens

    def hear(self, reply: Completion) -> None:
        """Add a reply, without a token that ended it: the cache has not seen that, and the template writes its own."""
        ended = not reply.truncated and reply.tokens[-1] in self.tokenizer.added_tokens_decoder
        self.tokens += reply.tokens[:-1] if ended else reply.tokens
