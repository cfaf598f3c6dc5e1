"""Each baseline against its formula, written out token by token."""

import cmath
import math
import statistics

import pytest
import torch
from support import (
    BUDGET,
    WINDOW,
    assert_close,
    attach,
    feed,
    greedy,
    held,
    masked_logits,
    tokens,
    visibility,
)

from kvpop.cache_config import CacheConfig, resolve
from kvpop.errors import KvpopError
from kvpop.eval.controls import Planted
from kvpop.eval.query_statistics import measure_queries
from kvpop.eval.survival import ends as survival
from kvpop.hf.configs import shape_of
from kvpop.hf.layers import placement_of
from kvpop.hf.routing import routed, routing_arguments
from kvpop.hf.tiny import FAMILIES, tiny_config, tiny_model
from kvpop.kernels import random_draws, random_streams

LENGTH, SINKS, INTERVAL, HEADS, GROUP = 90, 4, 4, 2, 2
NAMES = ["h2o", "tova", "snapkv", "rkv", "vase", "triattention", "random:interval=4"]


def token_ends(model, policy, input_ids, **settings):
    return survival.token_ends(
        model, resolve(policy, CacheConfig(**settings), placement_of(model)), input_ids
    )


@pytest.fixture(scope="module")
def calibration():
    return measure_queries(tiny_model(), tokens(50, rows=2))


@pytest.fixture(params=NAMES)
def name(request, calibration, tmp_path):
    calibration.save(tmp_path / "queries")
    return (
        f"triattention:calibration={tmp_path / 'queries'}"
        if request.param == "triattention"
        else request.param
    )


class Naive:
    """The first layer, whose queries and keys no eviction changes."""

    def __init__(self, model, input_ids, calibration):
        calls = []
        with routed(model), torch.no_grad():
            arguments = routing_arguments(
                lambda *call: (calls.append(call), call[1])[1], torch.arange(LENGTH)[None]
            )
            model.model(input_ids, use_cache=False, **arguments)
        self.queries, self.keys, self.values = (part[0].double() for part in calls[0][1:4])
        self.scale, self.calibration = calls[0][5].scale, calibration
        self.received = torch.zeros(HEADS, LENGTH, dtype=torch.float64)

    def attention(self, head, query, alive):
        """Averaged over the group, and 0 for tokens after the query."""
        seen = [t for t in alive if t <= query]
        logits = self.queries[head * GROUP : (head + 1) * GROUP, query] @ self.keys[head, seen].T * self.scale
        return torch.cat([logits.softmax(-1).mean(0), torch.zeros(len(alive) - len(seen))])

    def h2o(self, head, now, alive):
        return [math.inf if t > now - BUDGET // 2 else self.received[head, t].item() for t in alive]

    def tova(self, head, now, alive):
        return sum(self.attention(each, now - 1, alive) for each in range(HEADS)).tolist()

    def snapkv(self, head, now, alive):
        mean = torch.stack(
            [self.attention(head, query, alive) for query in range(max(0, now - 64), now)]
        ).mean(0)
        return [mean[max(0, i - 2) : i + 3].sum().item() / 5 for i in range(len(alive))]

    def rkv(self, head, now, alive):
        keys = self.keys[head, alive]
        cosines = torch.cosine_similarity(keys[:, None], keys[None], dim=-1).fill_diagonal_(0)
        redundancy = (cosines.sum(1) / (len(alive) - 1)).softmax(0)
        return (0.5 * torch.tensor(self.snapkv(head, now, alive)) - 0.5 * redundancy).tolist()

    def random(self, head, now, alive):
        return random_draws(random_streams(0, 0, HEADS)[head], now, torch.tensor(alive)).tolist()

    def vase(self, head, now, alive):
        contested = [t for t in alive if SINKS <= t <= now - WINDOW]
        widest = sorted(contested, key=lambda t: self.values[head, t].min() - self.values[head, t].max())[
            : BUDGET // 4
        ]
        # A race of exponential clocks samples in proportion to their rates.
        clocks = [-math.log((draw + 0.5) / 2**32) for draw in self.random(head, now, alive)]
        rates = self.snapkv(head, now, alive)
        return [
            math.inf if t in widest else rate / clock
            for t, rate, clock in zip(alive, rates, clocks, strict=True)
        ]

    def triattention(self, head, now, alive):
        frequencies, standardised = self.calibration.frequencies[0].tolist(), []
        for query_head in range(head * GROUP, (head + 1) * GROUP):
            means, sizes = (
                self.calibration.mean[0, query_head].tolist(),
                self.calibration.magnitude[0, query_head].tolist(),
            )
            scores = []
            for key in self.keys[head, alive].tolist():
                score = 0
                for band, (mean, size, frequency) in enumerate(zip(means, sizes, frequencies, strict=True)):
                    k = complex(key[band], key[band + 8])
                    turns = (cmath.exp(1j * frequency * (now + 2**power)) for power in range(17))
                    score += (mean * sum(turns) / 17 * k.conjugate()).real + (size - abs(mean)) * abs(k)
                scores.append(score)
            centre, spread = statistics.fmean(scores), statistics.stdev(scores)
            standardised.append([(score - centre) / spread for score in scores])
        return list(map(max, *standardised))

    def token_ends(self, name, head):
        ends, alive = [LENGTH] * LENGTH, []
        for now in range(LENGTH):
            if len(alive) == BUDGET:
                scores = zip(getattr(self, name)(head, now, alive), alive, strict=True)
                for _, token in sorted((score, t) for score, t in scores if SINKS <= t <= now - WINDOW)[
                    :INTERVAL
                ]:
                    alive.remove(token)
                    ends[token] = now
            alive.append(now)
            self.received[head, alive] += self.attention(head, now, alive)
        return ends


def test_it_follows_its_formula(model, name, calibration):
    # Distinct tokens, or equal values would tie.
    input_ids = torch.randperm(256, generator=torch.Generator().manual_seed(0))[None, :LENGTH] + 3
    naive = Naive(model, input_ids, calibration)
    actual = token_ends(model, name, input_ids[0], budget=BUDGET, window=WINDOW, protect_prompt=False)
    assert actual[0].tolist() == [naive.token_ends(name.partition(":")[0], head) for head in range(HEADS)]


def test_chunks_steps_and_a_masked_pass_agree(model, name, tmp_path):
    input_ids = torch.randperm(256, generator=torch.Generator().manual_seed(1))[None, :LENGTH] + 3
    decoded, seen = visibility(model, name, input_ids)
    assert seen.sum(-1).max() == BUDGET
    with attach(model, name) as cache:
        first = feed(model, cache, input_ids[:, :50], [1, 40, 9])
        cache.save(tmp_path / "cache")
    with attach(model, name) as cache:
        cache.load(tmp_path / "cache")
        chunked = torch.cat([first, feed(model, cache, input_ids[:, 50:], 40)], 1)
    assert held(cache)[1][0] == [head.nonzero()[:, 0].tolist() for head in seen[1, :, -1]]
    for logits in (decoded, chunked):
        assert_close(logits, masked_logits(model, input_ids, seen))


@pytest.mark.parametrize("policy", ["h2o", "snapkv"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_padded_row_equals_its_solo_run(family, policy):
    model, input_ids = tiny_model(family), tokens(70, rows=2)
    mask = torch.ones_like(input_ids)
    mask[0, :45] = 0
    with attach(model, policy) as cache:
        together = greedy(model, cache, input_ids, attention_mask=mask)[1]
        for row, start in enumerate((45, 0)):
            cache.reset()
            assert_close(greedy(model, cache, input_ids[row : row + 1, start:])[1][0], together[row])


def test_no_token_is_seen_past_a_sliding_window():
    ends = token_ends(tiny_model("gemma3_text"), "h2o", tokens(150)[0], budget=BUDGET, window=WINDOW)
    assert (ends[0] - torch.arange(150)).max() == 48 and ends[1, 0, 0] == 150


@pytest.mark.parametrize("interval", [1, 4])
def test_random_follows_its_survival_law(model, interval):
    length, kept = 1500, BUDGET - SINKS - WINDOW + 1 - interval
    settings = {"budget": BUDGET, "window": WINDOW, "protect_prompt": False}
    ends = token_ends(model, f"random:interval={interval}", tokens(length)[0], **settings)
    born = torch.arange(length)
    first_round = born + WINDOW + (BUDGET - born - WINDOW) % interval
    survived = ((ends - first_round) // interval)[..., BUDGET:1000]
    for rounds in (1, 5, 15):
        expected = (kept / (kept + interval)) ** rounds
        assert (survived >= rounds).float().mean() == pytest.approx(expected, abs=0.025)
    assert not torch.equal(ends[0, 0], ends[0, 1]) and not torch.equal(ends[0, 0], ends[1, 0])
    shared = token_ends(model, f"random:interval={interval},shared=true", tokens(200)[0], **settings)
    assert (shared == shared[0, 0]).all()


@pytest.mark.parametrize("family", [name for name in FAMILIES if shape_of(tiny_config(name)).linear is None])
def test_calibration_finds_the_queries_before_rotation(family):
    # With one token repeated, the first layer's query is the same everywhere until RoPE turns it.
    calibration = measure_queries(tiny_model(family), [torch.full((40,), 7)])
    assert_close(calibration.mean[0].abs(), calibration.magnitude[0])
    first = calibration.frequencies[0, :8]
    assert first[0] == pytest.approx(1) and (first.diff() < 0).all()
    assert calibration.frequencies[1].any() == (family != "smollm3")


def test_a_calibration_is_tied_to_its_model(calibration, tmp_path):
    calibration.save(tmp_path / "queries")
    policy = f"triattention:calibration={tmp_path / 'queries'}"
    with pytest.raises(KvpopError, match="kvpop calibrate"), attach(tiny_model(seed=1), policy):
        pass


def test_a_planted_fact_lives_only_in_its_heads(model):
    policy = Planted(heads=1).knowing((10, 14))
    ends = token_ends(model, policy, tokens(LENGTH)[0], budget=BUDGET, window=WINDOW)[..., 10:14]
    assert (ends[:, 0] == LENGTH).all() and (ends[:, 1] < BUDGET + 4).all()


@pytest.mark.parametrize("policy", ["oracle", "planted"])
def test_controls_are_unknown_outside_an_evaluation(model, policy):
    with pytest.raises(KvpopError, match="Unknown policy"), attach(model, policy):
        pass
