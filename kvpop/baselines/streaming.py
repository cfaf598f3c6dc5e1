"""Newest first (StreamingLLM, arXiv 2309.17453)."""

from torch import Tensor

from kvpop.policy import Policy, Tokens


class Streaming(Policy):
    """Keeps the sinks and the newest tokens."""

    @property
    def identity(self) -> str:
        # Recency differs only in its default protection, which is recorded on its own.
        return "Streaming"

    def score(self, tokens: Tokens) -> Tensor:
        return tokens.positions


class Recency(Streaming):
    """Keeps the prompt as well."""

    protect_prompt = True
