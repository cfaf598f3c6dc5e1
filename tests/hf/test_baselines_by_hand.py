"""Each baseline on a case small enough to work out from its paper's formula with a pencil."""

import math
from dataclasses import replace

import pytest
import torch
from support import attach, held, tokens

from kvpop.baselines import build_baseline
from kvpop.baselines.triattention import QueryStatistics, TriAttention
from kvpop.hf.configs import shape_of
from kvpop.hf.tiny import tiny_model
from kvpop.kernels import Attention
from kvpop.policy import Budget, CachedTokens, LayerRule
from kvpop.train.distiller import Distiller
from kvpop.train.recipe import Recipe

WEIGHTS = [1, 2, 3, 4, 5, 5]


def six_tokens(window=1, **fields):
    """One head is full. The last query gives token t the attention WEIGHTS[t] / 20."""
    keys = torch.tensor([[math.log(weight), 0.0] for weight in WEIGHTS])[None, None]
    case = CachedTokens(
        rule=LayerRule(0, 6, window, None),
        layer_attention=Attention(1.0),
        last_position=0,
        protected=torch.tensor([[[0]]]),
        now=torch.tensor([[[6]]]),
        keys=keys,
        values=torch.zeros_like(keys),
        received=torch.tensor([[[3.0, 0.2, 1.5, 0.9, 0.1, 0.3]]]),
        positions=torch.arange(6)[None, None],
        queries=torch.tensor([[[[1.0, 0.0]]]]),
        query_positions=torch.tensor([[5]]),
    )
    return replace(case, **fields)


def scores(name, case, seed=0):
    policy = build_baseline(name)
    policy.bind(
        replace(shape_of(tiny_model().config), kv_heads=1), Budget(6, 0, 1), seed, torch.device("cpu")
    )
    return policy.rate(case)[0, 0]


def test_h2o_keeps_the_newest_half_and_the_heavy_hitters():
    # With token 6, the newest three are 4 to 6. Of the rest, token 1 has had the least.
    assert scores("h2o", six_tokens()).argsort().tolist() == [1, 3, 2, 0, 4, 5]
    assert scores("h2o:recent=0", six_tokens()).argmin() == 4


def test_h2o_gives_up_its_newest_half_before_a_protected_prompt():
    with attach(tiny_model(), "h2o", protect_prompt=22) as cache:
        cache.prefill(tokens(80))
        assert held(cache)[0][0][0][:22] == list(range(22))


def test_tova_is_the_last_querys_attention():
    assert scores("tova", six_tokens()).tolist() == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.25, 0.25])


# The sums of five neighbours, over 5, over 20, and over the 6 queries so far.
POOLED = [total / 600 for total in (6, 10, 15, 19, 17, 14)]


def test_snapkv_pools_the_mean_attention():
    assert scores("snapkv", six_tokens()).tolist() == pytest.approx(POOLED)


def test_among_candidates_the_window_takes_no_attention():
    # The four candidates' weights sum to 10.
    expected = [total / 300 for total in (6, 10, 10, 9)]
    assert scores("snapkv:candidates=true", six_tokens(window=3))[:4].tolist() == pytest.approx(expected)


def test_rkv_subtracts_the_redundancy():
    # Token 0's key is 0. Each other has the cosines 1, 1, 1, 1 and 0, whose mean is 0.8.
    shares = [1, *[math.exp(0.8)] * 5]
    expected = [
        0.5 * importance - 0.5 * share / sum(shares) for importance, share in zip(POOLED, shares, strict=True)
    ]
    assert scores("rkv", six_tokens()).tolist() == pytest.approx(expected)


def test_vase_keeps_the_widest_value_and_samples_the_rest_by_attention():
    values = torch.zeros(1, 1, 6, 2)
    values[..., 1, 0] = 9
    policy, case, shape = build_baseline("vase"), six_tokens(values=values), shape_of(tiny_model().config)
    orders = []
    for seed in range(1500):
        policy.bind(replace(shape, kv_heads=1), Budget(6, 0, 1), seed, torch.device("cpu"))
        orders.append(policy.rate(case)[0, 0].argsort(descending=True))
    first, second = torch.stack(orders).T[:2]
    assert (first == 1).all()
    assert (second.bincount() / 1500).tolist() == pytest.approx(
        [x / 71 for x in (6, 0, 15, 19, 17, 14)], abs=0.035
    )


def test_triattention_adds_the_expected_product_and_the_spread(tmp_path):
    # A band that does not turn, with the mean query 1 and the mean size 3: a key k scores Re(k) + 2 |k|.
    QueryStatistics(torch.ones(1, 1, 1) + 0j, torch.full((1, 1, 1), 3.0), torch.zeros(1, 1), {}).save(
        tmp_path / "q"
    )
    keys = torch.tensor([[1.0, 0], [-1, 0], [0, 1], [3, 4], [0, 0], [-3, 4]])[None, None]
    raw = torch.tensor([3.0, 1, 2, 13, 0, 7])
    found = TriAttention(tmp_path / "q").rate(six_tokens(keys=keys))[0, 0]
    torch.testing.assert_close(found, (raw - raw.mean()) / raw.std())


def test_streaming_keeps_the_sinks_and_the_newest():
    with attach(tiny_model(), "streaming", 6, sinks=2, window=1) as cache:
        cache.prefill(tokens(10))
        assert held(cache)[0][0][0] == [0, 1, 6, 7, 8, 9]


def test_dms_asks_for_its_compression_gradually():
    method = Distiller(Recipe("tiny:llama", 32, window=8, scorer="dms")).method
    method.prepare([], steps=60)
    # From 1 to 128 / 32 in 30 steps, the ratio passes 2 and 3.
    assert [method.wanted(128, step) for step in (0, 10, 20, 30, 59)] == pytest.approx(
        [0, 1 / 2, 2 / 3, 0.75, 0.75]
    )
