"""Newest first (StreamingLLM, arXiv 2309.17453)."""

from typing import Any

from torch import Tensor

from kvpop.policy import Evictor, Tokens


class Streaming(Evictor):
    """Keeps the sinks and the newest tokens."""

    reads_vectors = False
    is_tokenwise = True

    def describe(self) -> dict[str, Any]:
        # Recency differs only in its default protection, which is recorded on its own.
        return {"name": "Streaming"}

    def score(self, tokens: Tokens) -> Tensor:
        return tokens.positions


class Recency(Streaming):
    """Keeps the prompt as well."""

    protect_prompt = True
