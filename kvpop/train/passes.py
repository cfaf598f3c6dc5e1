"""Attention for whole documents during training: dense for the teacher, sparse for the student.

Each document of a batch is attended on its own, so nothing crosses a boundary between packed documents.
"""

from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvpop.data import Span
from kvpop.kernels import Attention, Gates
from kvpop.policy import Budget, LayerRule
from kvpop.policy.rule import attend
from kvpop.scorers import Scorer
from kvpop.scorers.target import attention_target
from kvpop.train.recipe import Recipe

UNGATED = 1e9


class Features(NamedTuple):
    """One document in one layer: what scorers read, as in `LayerDocument`, and the two fields of its `Target`."""

    keys: Tensor
    values: Tensor
    hidden: Tensor
    target: Tensor
    by_age: Tensor

    def joined(self, borrower: "Features") -> "Features":
        """Add a borrower's query heads to each group, in which the head that wants a token most decides."""
        return self._replace(
            target=self.target.maximum(borrower.target), by_age=self.by_age.maximum(borrower.by_age)
        )


class LayerDocument(NamedTuple):
    """One document in one layer, on its way into attention: `[1, heads, S, D]`, and `hidden` `[1, S, C]`.

    A layer that borrows has its lender's rule, keys and values, and an empty `hidden`.
    """

    number: int
    rule: LayerRule
    query: Tensor
    keys: Tensor
    values: Tensor
    hidden: Tensor
    attention: Attention

    @property
    def key(self) -> tuple[int, int]:
        return self.number, self.rule.layer

    @property
    def positions(self) -> Tensor:
        return positions_like(self.keys[..., 0])

    @property
    def scorer_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.keys.detach(), self.values.detach(), self.hidden.detach()

    def attend(self, ends: Tensor, gates: Gates | None = None) -> tuple[Tensor, Tensor]:
        return attend(self.query, self.keys, self.values, ends, self.attention, gates)

    def attend_densely(self) -> tuple[Tensor, Tensor]:
        return self.rule.attend_densely(self.query, self.keys, self.values, self.attention)

    def features(self, lse: Tensor, recipe: Recipe) -> Features:
        target = attention_target(
            self.query, self.keys, lse, self.attention, self.rule, recipe.target_epsilon, recipe.target_order
        )
        return Features(*self.scorer_inputs, *target)


def positions_like(scores: Tensor) -> Tensor:
    return torch.arange(scores.shape[-1], dtype=torch.int32, device=scores.device).expand_as(scores)


class DensePass:
    """Attends as the dense model does."""

    def __init__(self, spans: list[Span], rules: list[LayerRule]) -> None:
        self.spans = spans
        self.rules = rules
        self._lent: dict[tuple[int, int], tuple[Tensor, Gates | None]] = {}

    def __call__(
        self,
        layer: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        hidden: Tensor | None,
        attention: Attention,
    ) -> Tensor:
        output = torch.zeros_like(query)
        attend = self._borrow if hidden is None else self._attend
        for index, span in enumerate(self.spans):
            row = slice(span.row, span.row + 1)
            tokens = slice(span.start, span.stop)
            vectors = query[row, :, tokens], keys[row, :, tokens], values[row, :, tokens]
            own_hidden = query.new_empty(0) if hidden is None else hidden[row, tokens]
            output[row, :, tokens] = attend(
                LayerDocument(index, self.rules[layer], *vectors, own_hidden, attention)
            )
        return output

    def _attend_under(
        self, document: LayerDocument, ends: Tensor, gates: Gates | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attend under these lifetimes and gates, as the layer's borrowers then will."""
        if document.rule.borrowers:
            self._lent.setdefault(document.key, (ends, gates))
        return document.attend(ends, gates)

    def _borrow(self, document: LayerDocument) -> Tensor:
        lent = self._lent.get(document.key)
        return document.attend(*lent)[0] if lent else DensePass._attend(self, document)

    def _attend(self, document: LayerDocument) -> Tensor:
        attention = document.attention
        query = document.query
        plain = not (document.rule.sliding_window or attention.softcap) and attention.sink_logits is None
        # On CUDA, SDPA serves grouped queries in fp32 only by building the whole matrix.
        # On an AMD CPU it takes over twice our kernel's time.
        if not plain or not query.is_cuda or query.dtype == torch.float32:
            return document.attend_densely()[0]
        return functional.scaled_dot_product_attention(
            query,
            document.keys,
            document.values,
            is_causal=True,
            scale=attention.scale,
            enable_gqa=True,
        )


class FeaturePass(DensePass):
    """Attends densely, and notes the `features` of each (document, layer) on the way."""

    def __init__(self, spans: list[Span], rules: list[LayerRule], recipe: Recipe) -> None:
        super().__init__(spans, rules)
        self.recipe = recipe
        self.features: dict[tuple[int, int], Features] = {}

    def _attend(self, document: LayerDocument) -> Tensor:
        output, lse = document.attend_densely()
        self.features[document.key] = document.features(lse, self.recipe)
        return output

    def _borrow(self, document: LayerDocument) -> Tensor:
        output, lse = document.attend_densely()
        self.features[document.key] = self.features[document.key].joined(document.features(lse, self.recipe))
        return output


class SparsePass(DensePass):
    """Attends under the scorer's lifetimes: in the hard pass, which equals decoding, or through soft gates.

    `ends` and `features` are noted once for each (document, layer). When activation checkpointing runs a
    layer again it finds them there, so it sees the same lifetimes and adds no second target.
    """

    def __init__(
        self, spans: list[Span], budget: Budget, scorer: Scorer, recipe: Recipe, *, soft: bool, targets: bool
    ) -> None:
        super().__init__(spans, budget.rules(scorer.shape))
        self.scorer = scorer
        self.recipe = recipe
        self.soft = soft
        self.targets = targets
        self.protected = [budget.protected(span.prompt_length) for span in spans]
        # For each document, since every head makes room for a protected prompt.
        self.own_rules = [budget.rules(scorer.shape, protected) for protected in self.protected]
        self.ends: dict[tuple[int, int], Tensor] = {}
        self.features: dict[tuple[int, int], Features] = {}
        self._borrowed: Counter[tuple[int, int]] = Counter()
        self._cutoffs: dict[tuple[int, int], Tensor] = {}
        self._decay_spans = budget.decay_spans(budget.head_slots(scorer.shape))

    def _attend(self, document: LayerDocument) -> Tensor:
        layer = document.rule.layer
        key = document.key
        rule = self.own_rules[document.number][layer]
        protected = self.protected[document.number]
        if not rule.is_scored and not self.targets:
            return super()._attend(document)
        with torch.set_grad_enabled(self.soft and torch.is_grad_enabled()):
            scores = self.scorer.score_sequence(layer, *document.scorer_inputs)
            priorities = self.scorer.aged(scores, layer, self._decay_spans[layer])
        first_time = key not in self.ends
        if first_time:
            self.ends[key], self._cutoffs[key] = rule.top(priorities, document.positions, protected)
            if self.soft:
                # Tokens just below the cutoff stay in view, so that the KL can ask for them back.
                wider = rule.widened(self.recipe.gate_budget)
                self.ends[key] = wider.top(priorities, document.positions, protected).ends
        gates = self._gates(rule, priorities, self._cutoffs[key], protected) if self.soft else None
        output, lse = self._attend_under(document, self.ends[key], gates)
        if self.targets and first_time:
            if not self.scorer.reads_hidden:
                # Every layer's features wait for the loss, and the hidden state is the largest.
                document = document._replace(hidden=document.hidden.new_empty(0))
            self.features[key] = self._features(document, lse)
        return output

    def _borrow(self, document: LayerDocument) -> Tensor:
        if not self.targets:
            return super()._borrow(document)
        key = document.key
        output, lse = document.attend(*self._lent[key])
        # Any more calls are those of activation checkpointing.
        if self._borrowed[key] < document.rule.borrowers:
            self._borrowed[key] += 1
            self.features[key] = self.features[key].joined(self._features(document, lse))
        return output

    @torch.no_grad()
    def _features(self, document: LayerDocument, sparse_lse: Tensor) -> Features:
        lse = sparse_lse if self.recipe.lse == "sparse" else document.attend_densely()[1]
        return document.features(lse, self.recipe)

    def _gates(self, rule: LayerRule, priorities: Tensor, cutoffs: Tensor, protected: int) -> Gates:
        scaled = (priorities / self.recipe.gate_temperature).float()
        levels = scaled.gather(-1, cutoffs.clamp(min=0).long())
        positions = positions_like(scaled)
        # Nothing is gated while a head has room. If protected tokens fill it, all others are shut out.
        levels = levels.masked_fill(cutoffs < protected, UNGATED / 2)
        levels = levels.masked_fill((cutoffs < 0) | (positions < rule.full_at(scaled.device)), -UNGATED)
        return Gates(scaled.masked_fill(positions < protected, UNGATED), levels, rule.window)
