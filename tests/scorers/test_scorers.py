import pytest
import torch

from kvpop.policy import ModelShape
from kvpop.scorers import ScorerConfig, ScorerInputs, build_scorer

SHAPE = ModelShape(query_heads=4, kv_heads=2, head_dim=8, hidden_size=16, horizons=(None, None))


@pytest.mark.parametrize(
    ("kind", "delay", "moved"), [("mlp", 0, [20]), ("mlstm", 0, range(20, 30)), ("mlstm", 5, range(15, 25))]
)
@torch.no_grad()
def test_a_score_sees_exactly_its_delay_ahead_and_only_its_own_head(kind, delay, moved):
    torch.manual_seed(0)
    scorer = build_scorer(ScorerConfig(kind, delay=delay), SHAPE)
    keys, values = torch.randn(2, 1, 2, 30, 8)
    before = scorer.rank_sequence(1, keys, values)
    keys[0, 0, 20] = torch.randn(8)
    change = (scorer.rank_sequence(1, keys, values) - before).abs()[0] > 1e-6
    assert change[0].nonzero()[:, 0].tolist() == list(moved)
    assert not change[1].any()


@pytest.mark.parametrize(("step", "gaps"), [(1, [1, 1, 1]), (2, [0, 1, 0])])
@torch.no_grad()
def test_decay_ranks_neighbours_a_million_tokens_in(step, gaps):
    scorer = build_scorer(ScorerConfig("mlp", decay=0.999, decay_step=step), SHAPE)
    same = torch.zeros(1, 1, 2, 4, 8)
    priorities = scorer(ScorerInputs(slice(0, 1), same, same, torch.arange(4) + 1_000_000), {})[0, 0, 0]
    assert priorities.diff().tolist() == pytest.approx([gap * 0.0010005 for gap in gaps], rel=1e-4)
