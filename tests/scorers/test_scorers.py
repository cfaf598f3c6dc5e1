import pytest
import torch

from kvpop.policy import Budget, ModelShape
from kvpop.scorers import ScorerConfig, build_scorer

SHAPE = ModelShape(query_heads=4, kv_heads=2, head_dim=8, hidden_size=16, sliding_windows=(None, None))


@pytest.mark.parametrize(
    ("kind", "delay", "moved"), [("mlp", 0, [20]), ("mlstm", 0, range(20, 30)), ("mlstm", 5, range(15, 25))]
)
@torch.no_grad()
def test_a_score_sees_exactly_its_delay_ahead_and_only_its_own_head(kind, delay, moved):
    torch.manual_seed(0)
    scorer = build_scorer(ScorerConfig(kind, delay=delay), SHAPE)
    keys, values = torch.randn(2, 1, 2, 30, 8)
    hidden = torch.randn(1, 30, 16)
    before = scorer.score_sequence(1, keys, values, hidden)
    keys[0, 0, 20] = torch.randn(8)
    change = (scorer.score_sequence(1, keys, values, hidden) - before).abs()[0] > 1e-6
    assert change[0].nonzero()[:, 0].tolist() == list(moved)
    assert not change[1].any()


@pytest.mark.parametrize(("step", "gaps"), [(1, [1, 1, 1]), (2, [0, 1, 0])])
@torch.no_grad()
def test_decay_ranks_neighbours_a_million_tokens_in(step, gaps):
    scorer = build_scorer(ScorerConfig("mlp", decay=0.999, decay_step=step), SHAPE)
    priorities = scorer.aging(slice(0, 1), torch.arange(4) + 1_000_000, torch.ones(1, 2))[0, 0, 0]
    assert priorities.diff().tolist() == pytest.approx([gap * 0.0010005 for gap in gaps], rel=1e-4)


@pytest.mark.parametrize(("kind", "delay"), [("mlp", 0), ("mlstm", 0), ("mlstm", 5)])
@torch.no_grad()
def test_a_hidden_state_moves_its_own_tokens_score_alone(kind, delay):
    scorer = build_scorer(ScorerConfig(kind, delay=delay, hidden_state=True), SHAPE)
    (keys, values), hidden = torch.randn(2, 1, 2, 30, 8), torch.randn(1, 30, 16)
    before = scorer.score_sequence(1, keys, values, hidden)
    hidden[0, 20] = torch.randn(16)
    moved = (scorer.score_sequence(1, keys, values, hidden) - before).abs()[0] > 1e-6
    assert moved.nonzero().tolist() == [[0, 20], [1, 20]]


@torch.no_grad()
def test_a_decay_by_budget_spans_a_heads_slots_and_more_above_the_mean():
    scorer = build_scorer(ScorerConfig("mlp", decay=0.5, decay_unit="budget"), SHAPE)
    priorities = scorer.aged(torch.zeros(1, 2, 201), 0, Budget(50).decay_spans(torch.tensor([20, 100])))[0]
    assert [priorities[0, 20].exp(), priorities[1, 200].exp()] == pytest.approx([2, 2])


@torch.no_grad()
def test_an_mlstm_without_keys_reads_only_values():
    scorer = build_scorer(ScorerConfig("mlstm", delay=5, memory_keys=False), SHAPE)
    (keys, values, other), hidden = torch.randn(3, 1, 2, 30, 8), torch.randn(1, 30, 16)
    before = scorer.score_sequence(1, keys, values, hidden)
    assert torch.equal(scorer.score_sequence(1, other, values, hidden), before)
    assert not torch.equal(scorer.score_sequence(1, keys, other, hidden), before)


@pytest.mark.parametrize(("lifetime", "keeps_both"), [("linear", False), ("exponential", True)])
@torch.no_grad()
def test_an_exponential_lifetime_keeps_an_old_fact_and_the_newest_tokens(lifetime, keeps_both):
    torch.manual_seed(0)
    scores = torch.randn(1, 2, 1000).double()
    scores[..., 10] = 6
    scores[..., -20:] = -3
    kept = []
    for decay in (0.9, 0.5, 0.1, 0.01, 0.001):
        config = ScorerConfig("mlp", decay=decay, decay_unit="budget", lifetime=lifetime)
        priorities = build_scorer(config, SHAPE).aged(scores, 0, torch.tensor([100.0, 100.0]))
        kept.append({10, *range(980, 1000)} <= set(priorities[0, 0].topk(100).indices.tolist()))
    assert any(kept) == keeps_both


def test_a_huge_score_still_fits_a_rounded_slots_priority():
    scorer = build_scorer(ScorerConfig("mlp", lifetime="exponential"), SHAPE)
    assert scorer.worth(torch.tensor([1e4, -1e4]).double()).float().isfinite().all()
