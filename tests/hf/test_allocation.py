"""Budgets that differ between layers and heads."""

import copy
import random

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
    untrained_export,
    visibility,
)

from kvpop import KvpopError
from kvpop.hf.configs import shape_of
from kvpop.hf.tiny import tiny_model
from kvpop.policy import Allocation, Budget, ModelShape
from kvpop.scorers import ScorerPolicy, build_scorer
from kvpop.train.recipe import Recipe

BY_HEAD, BY_LAYER = [[0, 5], [2, 1]], [1, 3]


def counts(cache, row=0):
    return [[len(head) for head in layer[row]] for layer in held(cache)]


def test_slots_never_exceed_the_budget_and_always_fit_the_protected_tokens():
    draw = random.Random(0)
    for _ in range(300):
        layers, heads, budget = draw.randint(1, 5), draw.randint(1, 4), draw.randint(13, 5000)
        sliding_windows = tuple(draw.choice([None, None, 64, 1000]) for _ in range(layers))
        shares = [[draw.expovariate(1) ** 4 for _ in range(heads)] for _ in range(layers)]
        protected = draw.randint(0, budget - WINDOW)
        limits = Budget(budget, 4, WINDOW, True, Allocation.of(shares))
        rules = limits.rules(ModelShape(heads, heads, 8, 8, sliding_windows), protected)
        slots = [each for rule in rules for each in rule.head_slots or [rule.slots] * heads]
        assert (budget - 1) * len(slots) <= sum(slots) <= budget * len(slots)
        assert min(slots) >= max(4, protected) + WINDOW
        stored = sum(min(n, rule.capacity) for rule in rules for n in rule.head_slots or [rule.slots] * heads)
        assert stored <= heads * sum(
            min(budget, sliding_window or budget) for sliding_window in sliding_windows
        )


@pytest.mark.parametrize(
    ("shares", "expected"), [(BY_HEAD, [[13, 60], [32, 22]]), (BY_LAYER, [[22, 22], [41, 41]])]
)
def test_every_way_of_feeding_matches_the_reference(policy, shares, expected, device):
    model, text = tiny_model().to(device), tokens(150, device=device)
    stepwise, seen = visibility(model, policy, text, allocation=shares)
    assert seen.sum(-1).amax(-1).tolist() == expected
    assert_close(stepwise, masked_logits(model, text, seen))
    for sizes in (150, [3, 1, 2, 20, 1, 1, 27, 95]):
        with attach(model, policy, allocation=shares) as cache:
            assert_close(feed(model, cache, text, sizes), stepwise)
            assert counts(cache) == expected
            assert cache.peak_slots == [max(map(max, expected))]


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_sliding_layers(family):
    model, text = tiny_model(family), tokens(200)
    stepwise, seen = visibility(model, "random", text, budget=20, allocation=BY_HEAD)
    assert_close(stepwise, masked_logits(model, text, seen))
    with attach(model, "random", 20, allocation=BY_HEAD) as cache:
        assert_close(feed(model, cache, text, [70, 1, 129]), stepwise)


def test_only_the_slots_that_heads_have_take_keys_and_values(model):
    with attach(model, "random", allocation=BY_HEAD) as cache:
        feed(model, cache, tokens(100), 100)
        slots, padding = 13 + 60 + 32 + 22, 8 + 4
        assert cache.nbytes == slots * (2 * 16 * 4 + 12) + padding + 6 * 8


def test_a_padded_batch_gives_each_row_its_own_result(model, policy):
    prompts = tokens(70, rows=2)
    mask = torch.ones_like(prompts)
    mask[1, :45] = 0
    with attach(model, policy, allocation=BY_HEAD) as cache:
        together = greedy(model, cache, prompts, attention_mask=mask)[1]
        cache.reset()
        assert_close(greedy(model, cache, prompts[1:, 45:])[1], together[1:])


def test_every_head_makes_room_for_a_protected_prompt_and_a_saved_cache_remembers(model, tmp_path):
    text = tokens(120)
    with attach(model, "random", allocation=BY_HEAD, protect_prompt=True) as cache:
        cache.prefill(text[:, :20], chunk_size=7)
        feed(model, cache, text[:, 20:100], [79, 1])
        assert counts(cache) == [[29, 36], [32, 30]]
        assert all(head[:20] == list(range(20)) for layer in held(cache) for head in layer[0])
        cache.save(tmp_path / "cache")
        expected = feed(model, copy.deepcopy(cache), text[:, 100:], 1)
        cache.reset()
        cache.load(tmp_path / "cache")
        assert torch.equal(feed(model, cache, text[:, 100:], 1), expected)
    with (
        attach(model, "random@even", protect_prompt=True) as cache,
        pytest.raises(KvpopError, match="allocation"),
    ):
        cache.load(tmp_path / "cache")


@pytest.mark.parametrize("name", ["streaming", "h2o", "tova", "snapkv", "rkv", "vase", "random:interval=4"])
def test_a_baseline_borrows_an_exports_allocation(model, tmp_path, name):
    folder = untrained_export(model, "mlp", tmp_path / "a@b", allocation=Allocation.of(BY_HEAD))
    with attach(model, f"{name}@{folder}") as cache:
        stepwise = feed(model, cache, tokens(90), 1)
        slots = [cache.positions(layer).shape[-1] for layer in range(2)]
        cache.reset()
        assert_close(feed(model, cache, tokens(90), 90), stepwise)
    assert slots == ([60, 32] if name == "streaming" else [36, 27])


def test_a_lender_is_checked_when_its_allocation_is_named_again(model, tmp_path):
    folder = untrained_export(model, "mlp", tmp_path / "allocation_source", allocation=Allocation.of(BY_HEAD))
    other = copy.deepcopy(model)
    other.model.layers[0].mlp.up_proj.weight.data.neg_()
    with (
        pytest.raises(KvpopError, match="allow_other_weights"),
        attach(other, f"random@{folder}", allocation=Allocation.of(BY_HEAD)),
    ):
        pass


def test_scorers_keep_the_same_tokens_for_a_protected_prompt_as_for_its_length(model, tmp_path):
    folder, kept = untrained_export(model, "mlp", tmp_path / "export", allocation=Allocation.of(BY_HEAD)), []
    for protection in (True, 20):
        with attach(model, folder, protect_prompt=protection) as cache:
            feed(model, cache, tokens(200), [20, 180])
            kept.append((held(cache), cache._attachment.plan.policy._spans.tolist()))
    assert kept[0] == kept[1]


def test_an_export_brings_its_allocation_to_any_budget(model, tmp_path):
    folder = untrained_export(model, "mlp", tmp_path / "a@b", allocation=Allocation.of(BY_LAYER))
    for name, budget, expected in ((folder, 113, 63), (str(folder), BUDGET, 22), (f"{folder}@even", 40, 40)):
        with attach(model, name, budget) as cache:
            assert cache.positions(0).shape[-1] == expected


@pytest.mark.parametrize(
    ("allocation", "message"),
    [
        ([1, 2, 3], "2 layers and 2 KV heads"),
        ([[1, 2, 3], [1, 2, 3]], "2 layers and 2 KV heads"),
        ([1, -1], "finite numbers"),
        ([0, 0], "not all 0"),
        ([1, float("nan")], "finite numbers"),
        (["a", "b"], "finite numbers"),
        (3, "a share for each layer"),
        ("h2o", "no allocation to lend"),
    ],
)
def test_a_bad_allocation_is_refused(model, allocation, message):
    with pytest.raises(KvpopError, match=message), attach(model, "random", allocation=allocation):
        pass


def test_a_head_of_a_given_size_keeps_the_same_tokens_at_any_mean_budget(model):
    """So a head behaves as it did when calibration measured it."""
    recipe = Recipe("tiny:llama", BUDGET, window=WINDOW, scorer_width=16)
    torch.manual_seed(0)
    scorer = build_scorer(recipe.scorer_config(), shape_of(model.config))
    policy, kept = ScorerPolicy(scorer, recipe.even_budget()), []
    for budget, allocation in ((73, "even"), (33, [[1, 0], [0, 1 / 3]])):
        with attach(model, policy, budget, allocation=allocation) as cache:
            cache.prefill(tokens(400))
            kept.append(held(cache)[0][0][0])
    assert len(kept[0]) == 73 and kept[0] == kept[1]
