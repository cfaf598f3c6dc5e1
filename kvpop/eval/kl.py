"""The `kl` task: teacher-forced divergence from the dense model, through the real cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpop.data import Document
from kvpop.eval.divergence import divergence
from kvpop.hf.attach import attach
from kvpop.hf.head import Head
from kvpop.hf.policies import LoadedPolicy
from kvpop.policy import Budget


class KlResult(NamedTuple):
    """Means over the positions of one document at which a full cache has evicted something."""

    kl: float
    top1: float
    nbytes: int


class KlTask:
    """Runs the dense model once for each document, however many policies are compared with it."""

    def __init__(self, model: PreTrainedModel, documents: Sequence[Document]) -> None:
        self.model, self.documents = model, documents
        self._dense: dict[int, Tensor] = {}

    @torch.no_grad()
    def run(
        self, index: int, policy: LoadedPolicy, budget: Budget, seed: int, allow_other_weights: bool
    ) -> KlResult:
        model, document = self.model, self.documents[index]
        input_ids, decoder = document.tokens[None].to(model.device), model.get_decoder()
        if index not in self._dense:
            self._dense[index] = decoder(input_ids, use_cache=False).last_hidden_state[0].cpu()
        # Detached, it keeps the dense weights even while an export's own are swapped in.
        dense_head = Head.of(model)._replace(weight=model.get_output_embeddings().weight.detach())
        with attach(
            model,
            policy,
            budget.slots,
            sinks=budget.sinks,
            window=budget.window,
            protect_prompt=budget.protected(document.prompt_length),
            seed=seed,
            allow_other_weights=allow_other_weights,
        ) as cache:
            hidden = decoder(input_ids, **cache.as_argument()).last_hidden_state[0]
            start = budget.slots
            kl, top1 = divergence(self._dense[index][start:], dense_head, hidden[start:], Head.of(model))
            return KlResult(kl.mean().item(), top1.mean().item(), cache.nbytes)
