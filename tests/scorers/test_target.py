import pytest
import torch

from kvpop.kernels import Attention
from kvpop.policy import LayerRule
from kvpop.scorers.target import age_bands, attention_target


@pytest.mark.parametrize("order", [1, 2])
def test_the_target_is_a_power_mean_of_the_attention_at_each_age(order):
    torch.manual_seed(0)
    query, keys, rule = torch.randn(1, 4, 50, 8), torch.randn(1, 2, 50, 8), LayerRule(0, 16, 4)
    age = torch.arange(50)[:, None] - torch.arange(50)
    logits = (0.5 * query @ keys.repeat_interleave(2, dim=1).mT).masked_fill(age < 0, -torch.inf)

    def expected(young, old):
        counted = (age >= young) & (age < old)
        mean = (logits.softmax(-1) ** order * counted).sum(-2) / counted.sum(0).clamp(min=1)
        return (mean.unflatten(1, (2, 2)).amax(2) ** (1 / order) + 1e-6).log()

    target = attention_target(query, keys, logits.logsumexp(-1), Attention(0.5), rule, 1e-6, order)
    assert age_bands(rule, 50) == [(4, 16), (16, 50)]
    torch.testing.assert_close(target.overall, expected(4, 50))
    torch.testing.assert_close(target.by_age, torch.stack([expected(4, 16), expected(16, 50)]))
