"""The built-in scorers on a GPU, in a few launches for all of a call's requests. Their own `score` is the twin."""

import torch
from torch import Tensor
from torch.nn import functional

from kvpop.kernels.scoring.gpu import hidden_scores, normed_vectors, priorities
from kvpop.kernels.scoring.gpu_memory import add_due, recall
from kvpop.policy import FlatTokens
from kvpop.scorers.base import HIGHEST_SCORE, HeadLinear, Scorer
from kvpop.scorers.mlp import HiddenMlp, HiddenScorer, MlpScorer
from kvpop.scorers.mlstm import MlstmScorer


def flat_priorities(scorer: Scorer, tokens: FlatTokens, rates: Tensor) -> Tensor:
    """Return `[H, T]` in the page's dtype. `rates` `[H]` is the scorer's aging for one `decay_step`."""
    config = scorer.config
    with torch.cuda.device_of(rates), torch.autocast(rates.device.type, enabled=False):
        return priorities(
            _scores(scorer, tokens),
            tokens.positions,
            rates,
            tokens.paged.slots.fields["priorities"].dtype,
            config.delay,
            config.decay_step,
            HIGHEST_SCORE if config.lifetime == "exponential" else None,
        )


def _scores(scorer: Scorer, tokens: FlatTokens) -> Tensor:
    if isinstance(scorer, HiddenScorer):
        return _hidden(scorer.hidden, tokens)
    if isinstance(scorer, MlstmScorer):
        return _mlstm(scorer, tokens)
    assert isinstance(scorer, MlpScorer)
    features = _linear(scorer.up, _normed(scorer, tokens, delay=0), tokens.layer)
    return _linear(scorer.down, functional.silu(features), tokens.layer)[..., 0]


def _mlstm(scorer: MlstmScorer, tokens: FlatTokens) -> Tensor:
    config = scorer.config
    layer = tokens.layer
    newest = _normed(scorer, tokens, delay=0)
    judged = _normed(scorer, tokens, config.delay) if config.delay else newest
    written = _linear(scorer.write, newest, layer)
    queries_and_features = _linear(scorer.up, judged, layer)
    state = tokens.state
    recalled = recall(tokens.requests, written, queries_and_features, state["matrix"], state["log_scale"])
    features = queries_and_features[..., config.memory_width :] + _linear(scorer.read, recalled, layer)
    scores = _linear(scorer.down, functional.silu(features), layer)[..., 0]
    if scorer.hidden is not None:
        add_due(tokens.requests, scores, _hidden(scorer.hidden, tokens), state["waiting"])
    return scores


def _hidden(network: HiddenMlp, tokens: FlatTokens) -> Tensor:
    layer = tokens.layer
    return hidden_scores(
        tokens.hidden, network.up_weight[layer], network.bias[layer], network.down_weight[layer]
    )


def _normed(scorer: Scorer, tokens: FlatTokens, delay: int) -> Tensor:
    vectors = {"keys": tokens.keys, "values": tokens.values}
    if not scorer.config.memory_keys:
        del vectors["keys"]
    places = (tokens.owners, tokens.positions)
    return normed_vectors(tokens.paged, tokens.requests, places, vectors, scorer.shape.head_dim, delay)


def _linear(linear: HeadLinear, inputs: Tensor, layer: int) -> Tensor:
    """Map `[H, T, inputs]` to `[H, T, outputs]`. A layer that has fewer heads than others takes the first."""
    heads = len(inputs)
    return torch.baddbmm(linear.bias[layer, :heads, None], inputs, linear.weight[layer, :heads])
