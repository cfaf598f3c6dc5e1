"""A model's output layer, applied a few tokens at a time so that `[tokens, vocab]` never exists whole."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

TOKENS_AT_ONCE = 256


class Head(NamedTuple):
    weight: Tensor
    softcap: float | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Head":
        return cls(
            model.get_output_embeddings().weight, getattr(model.config, "final_logit_softcapping", None)
        )

    def log_probs(self, hidden: Tensor) -> Tensor:
        """`[n, hidden_size]` to fp32 `[n, vocab]`."""
        logits = functional.linear(hidden.to(self.weight), self.weight).float()
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        return logits.log_softmax(-1)
