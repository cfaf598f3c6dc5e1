"""The task `lookup`: how likely the answers to a document's questions are, once it has been read into a cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional
from transformers import PreTrainedModel

from kvpop.eval.tasks.task import TokenizedQuestion
from kvpop.hf.attach import attach
from kvpop.hf.cache import FixedCache
from kvpop.hf.overflow import check_finite
from kvpop.kernels import FULL_PRECISION

# What is left of a document when it is taken away, so that the questions still follow a text of its kind.
_BLIND_TOKENS = 64


class Bounds(NamedTuple):
    """The answers' loss with the whole document, and without it."""

    dense_loss: float
    blind_loss: float

    @classmethod
    def of(
        cls, model: PreTrainedModel, document: list[int], questions: Sequence[TokenizedQuestion]
    ) -> "Bounds":
        """Measure them while nothing is attached."""
        return cls(*(_unevicted(model, text, questions) for text in (document, document[-_BLIND_TOKENS:])))


def answers_loss(
    model: PreTrainedModel, cache: FixedCache, document: list[int], questions: Sequence[TokenizedQuestion]
) -> float:
    """Return the mean loss of the answers' tokens. Each question follows the document alone, in a fork of the cache."""
    cache.prefill(torch.tensor([document], device=model.device))
    losses = []
    for question in questions:
        tokens = torch.tensor(question.tokens, device=model.device)
        answer = tokens[question.answer_start :]
        logits = model(
            input_ids=tokens[None, :-1], logits_to_keep=len(answer), **cache.fork().as_argument()
        ).logits
        losses.append(functional.cross_entropy(logits[0].float(), answer.to(logits.device), reduction="none"))
    loss = torch.cat(losses)
    check_finite(loss, model.dtype)
    return loss.mean().item()


def _unevicted(model: PreTrainedModel, document: list[int], questions: Sequence[TokenizedQuestion]) -> float:
    """Use a cache with room for all. Unlike transformers' own, it can be forked in every family."""
    slots = len(document) + max(len(question.tokens) for question in questions)
    with attach(model, "streaming", slots, sinks=0, window=1, bits=FULL_PRECISION) as cache:
        return answers_loss(model, cache, document, questions)
