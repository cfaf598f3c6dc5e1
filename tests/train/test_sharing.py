"""QueryStatistics: the damage of each head, the slots that follow from it, and when it runs."""

import pytest
import torch
from support import BUDGET, WINDOW, tokens

from kvpop.data import Document, collate
from kvpop.hf.divergence import divergence
from kvpop.hf.head import OutputHead
from kvpop.policy import Budget, ModelShape
from kvpop.train.allocate import share_slots
from kvpop.train.damage import budget_grid
from kvpop.train.distiller import Distiller
from kvpop.train.models import hidden_states
from kvpop.train.passes import DensePass
from kvpop.train.recipe import Recipe
from kvpop.train.schedule import Schedule

SHAPE = ModelShape(query_heads=4, kv_heads=2, head_dim=8, hidden_size=16, sliding_windows=(None, None))


class OneHeadEvicts(DensePass):
    def __init__(self, network, batch, layer, head):
        super().__init__(batch.spans, network.method.rules)
        self.scorer, self.layer, self.head = network.scorer, layer, head

    def _attend(self, document):
        rule = document.rule
        ends = rule.unevicted(document.positions).clone()
        if rule.layer == self.layer:
            scores = self.scorer.score_sequence(rule.layer, *document.scorer_inputs)
            priorities = self.scorer.aged(scores, rule.layer, torch.tensor([BUDGET]))
            ends[:, self.head] = rule.top(priorities, document.positions, 4).ends[:, self.head]
        return document.attend(ends)[0]


def test_damage_estimates_the_kl_of_evicting_in_one_head_alone():
    torch.manual_seed(0)
    network = Distiller(Recipe("tiny:llama", BUDGET, window=WINDOW, scorer_width=16))
    model, estimated, actual = network.models.student, torch.zeros(2, 2), torch.zeros(2, 2)
    for layer in model.model.layers:
        # The estimate is of second order, so it is for small changes.
        layer.self_attn.o_proj.weight *= 0.1
    for seed in range(12):
        batch = collate([[Document("", tokens(56, seed)[0], None)]])
        damage = network.damage(batch, [BUDGET, 56])
        assert not damage[:, :, 1].any()
        estimated += damage[:, :, 0, -1] * (56 - BUDGET)
        with torch.no_grad():
            dense = hidden_states(model, batch, DensePass(batch.spans, network.method.rules))[0]
            for layer, head in torch.ones(2, 2).nonzero().tolist():
                sparse = hidden_states(model, batch, OneHeadEvicts(network, batch, layer, head))[0]
                actual[layer, head] += divergence(dense, OutputHead.of(model), sparse, OutputHead.of(model))[
                    0
                ].sum()
    torch.testing.assert_close(estimated, actual, rtol=0.3, atol=0)
    assert all(weight.grad is None for weight in network.parameters())


def test_damage_at_a_shorter_length_counts_only_the_queries_before_it():
    torch.manual_seed(0)
    network = Distiller(Recipe("tiny:llama", BUDGET, window=WINDOW, scorer_width=16))
    batch = collate([[Document("", tokens(4 * BUDGET)[0], None)]])
    damage = network.damage(batch, [BUDGET, 2 * BUDGET])
    # The larger budget first evicts where the shorter length ends.
    assert damage[:, :, 0].all() and damage[:, :, 1, 1].all()
    assert damage[:, :, 1, 0].max() < 1e-6 * damage[:, :, 1, 1].min()


def at_every_length(damage):
    return damage[..., None].expand(*damage.shape, damage.shape[-1])


def test_slots_go_where_they_remove_most_damage():
    """With a damage of `c / slots`, the best slots are in proportion to the root of `c`."""
    grid, costs = budget_grid(Budget(256), 100_000), torch.tensor([[1.0, 4.0], [9.0, 100.0]])
    assert grid[:3] == [37, 74, 148] and grid[-1] < 100_000 <= 2 * grid[-1]
    damage = at_every_length(costs[..., None] / torch.tensor(grid))

    def slots(by_layer):
        allocation = share_slots(damage, SHAPE, grid, 100_000, 256, by_layer)
        return Budget(256, allocation=allocation).head_slots(SHAPE).flatten().tolist()

    assert slots(False) == pytest.approx([64, 128, 192, 640], rel=0.05) and sum(slots(False)) <= 1024
    assert slots(True) == pytest.approx([90, 90, 422, 422], rel=0.05)
    assert share_slots(0 * damage, SHAPE, grid, 100_000, 256, False) is None


def test_sliding_layers_that_fit_the_budget_do_not_lower_the_price_of_a_slot():
    shape, grid = (
        ModelShape(4, 2, 8, 16, sliding_windows=(256,) * 5 + (None,)),
        budget_grid(Budget(256), 1024),
    )
    damage = torch.zeros(6, 2, len(grid))
    damage[5] = torch.tensor([[1.0], [9.0]]) / torch.tensor(grid)
    allocation = share_slots(at_every_length(damage), shape, grid, 1024, 256, False)
    *sliding, full = Budget(256, allocation=allocation).head_slots(shape).tolist()
    assert sliding == [[256, 256]] * 5 and full == pytest.approx([128, 384], rel=0.1)


@pytest.mark.parametrize(
    ("settings", "stages", "calibration"),
    [
        ({"kl_stage": 0.25}, "score score score kl", 3),
        ({"kl_stage": 0.25, "allocation": "even"}, "score score score kl", None),
        ({"kl_weight": 0}, "score score score score", 4),
        ({"score_weight": 0}, "kl kl kl kl", 0),
        ({"kl_stage": None}, "joint joint joint joint", 2),
        ({"backbone": "lora"}, "joint joint joint joint", 2),
        ({"scorer": "dms"}, "joint joint joint joint", None),
    ],
)
def test_stages(settings, stages, calibration):
    schedule = Schedule(Recipe("tiny:llama", **settings), 4)
    assert ([schedule.stage(step) for step in range(4)], schedule.calibration_step) == (
        stages.split(),
        calibration,
    )


def test_each_stage_has_a_cosine_of_its_own():
    schedule = Schedule(Recipe("tiny:llama", scorer_lr=1, warmup_steps=0, kl_stage=0.5, kl_lr_factor=0.1), 4)
    assert [schedule.rates(step)["scorer_lr"] for step in range(4)] == pytest.approx([1, 0.5, 0.1, 0.05])


def test_each_budget_gets_shares_of_its_own():
    """One head needs little, and the other gains nothing until it has much."""
    shape, grid = ModelShape(2, 2, 8, 16, sliding_windows=(None,)), budget_grid(Budget(256), 8192)
    slots = torch.tensor(grid)
    damage = torch.stack([100 * (1 - slots / 300).clamp(min=0) ** 2, (1 - slots / 8192) ** 2])[None]
    allocation = share_slots(at_every_length(damage), shape, grid, 8192, 128, False)
    assert [budget for budget, _ in allocation.by_budget] == [64, 128, 256, 512, 1024, 2048]
    heads = {
        mean: Budget(mean, allocation=allocation).head_slots(shape)[0].tolist() for mean in (128, 700, 2048)
    }
    assert heads[128][0] > 200 and heads[700][0] < 600 and heads[2048][0] < 700
    assert all(2 * mean - 2 <= sum(own) <= 2 * mean for mean, own in heads.items())


def test_a_small_budget_is_not_shared_for_the_longest_texts():
    """The second head matters only late in a long text, and would leave its slots empty in a short one."""
    shape, grid = ModelShape(2, 2, 8, 16, sliding_windows=(None,)), budget_grid(Budget(256), 8192)
    damage = at_every_length(torch.ones(1, 2, 1) / torch.tensor(grid)).clone()
    damage[0, 1, :, -1] *= 100
    allocation = share_slots(damage, shape, grid, 8192, 256, False)
    small, large = (Budget(mean, allocation=allocation).head_slots(shape)[0].tolist() for mean in (256, 1024))
    assert small == [256, 256] and large[1] > 5 * large[0]
