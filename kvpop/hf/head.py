"""A model's output layer, applied a few tokens at a time so that `[tokens, vocab]` never exists whole."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from kvpop.errors import KvpopError
from kvpop.hf.layers import weight_of
from kvpop.hf.spec import model_spec
from kvpop.kernels import soft_capped

TOKENS_AT_ONCE = 256


class OutputHead(NamedTuple):
    weight: Tensor
    softcap: float | None
    scale: float = 1.0
    bias: Tensor | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "OutputHead":
        layer = model.get_output_embeddings()
        spec = model_spec(model.config)
        if not isinstance(layer, nn.Linear):
            raise KvpopError(
                "This model has an adapter on its output layer. Merge it first, with merge_and_unload()."
            )
        # The Gemma 3 that also reads images leaves out its text model's cap.
        softcap = None if model.config.model_type == "gemma3" else spec.logit_softcap
        return cls(weight_of(layer, "weight"), softcap, spec.logit_scale, layer.bias)

    def log_probs(self, hidden: Tensor) -> Tensor:
        """`[n, hidden_size]` to fp32 `[n, vocab]`."""
        logits = functional.linear(hidden.to(self.weight), self.weight, self.bias).float()
        return soft_capped(logits if self.scale == 1 else logits * self.scale, self.softcap).log_softmax(-1)
