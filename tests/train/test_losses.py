import pytest
import torch
from torch.nn.functional import softplus

from kvpop.hf.divergence import divergence
from kvpop.hf.head import OutputHead
from kvpop.policy import LayerRule
from kvpop.train.losses import boundary_loss, distillation_loss, listwise_loss, topk_recall
from kvpop.train.schedule import warmup_cosine

RULE, SINKS, LENGTH = LayerRule(0, slots=12, window=3), 2, 60
POSITIONS = torch.arange(LENGTH).expand(1, 1, LENGTH)


def best(scores, eligible):
    return sorted(range(SINKS, eligible), key=lambda t: -scores[0, 0, t])[: RULE.slots - RULE.window - SINKS]


@pytest.mark.parametrize("margin", [0.0, 1.0])
def test_boundary_loss_and_recall_against_loops(margin):
    priorities, target = torch.randn(2, 1, 1, LENGTH, generator=torch.Generator().manual_seed(0))
    sides, shared = {1: [], -1: []}, []
    for query in range(RULE.slots, LENGTH):
        new = query - RULE.window
        boundary = best(target, new)[-1]
        lead = (target[0, 0, new] - target[0, 0, boundary]).item()
        sign = 1 if lead > 0 else -1
        loss = softplus(-sign * (priorities[0, 0, new] - priorities[0, 0, boundary]) / 0.5).item()
        sides[sign].append((1 + margin * abs(lead), loss))
        shared.append(len({*best(target, new + 1)} & {*best(priorities, new + 1)}) / 7)
    expected = sum(sum(w * loss for w, loss in side) / sum(w for w, _ in side) for side in sides.values()) / 2
    ideal = RULE.top(target, POSITIONS, SINKS)
    assert boundary_loss(priorities, target, ideal, RULE, SINKS, 0.5, margin).item() == pytest.approx(
        expected
    )
    recall = topk_recall(RULE.top(priorities, POSITIONS, SINKS).ends, ideal.ends, RULE, SINKS)
    assert recall.item() == pytest.approx(sum(shared) / len(shared))


def test_listwise_loss_against_loops():
    generator = torch.Generator().manual_seed(0)
    scores, by_age = (
        torch.randn(1, 1, LENGTH, generator=generator),
        torch.randn(3, 1, 1, LENGTH, generator=generator),
    )
    total = tokens = 0
    for target, ages in zip(by_age[:, 0, 0], (range(3, 12), range(12, 48), range(48, 60)), strict=True):
        queries = torch.tensor([sum(t >= SINKS and t + age < LENGTH for age in ages) for t in range(LENGTH)])
        p, q = ((queries * x.exp())[queries > 0] for x in (target, scores[0, 0]))
        p, q = p / p.sum(), q / q.sum()
        total, tokens = total + len(p) * (p * (p / q).log()).sum(), tokens + len(p)
    torch.testing.assert_close(listwise_loss(scores, by_age, RULE, SINKS), total / tokens)


def test_the_bucketed_kl_is_the_exact_one_on_a_coarser_vocabulary():
    torch.manual_seed(0)
    head, (teacher, student) = OutputHead(torch.randn(40, 8), None), torch.randn(2, 300, 8)
    p, q = head.log_probs(teacher).exp(), head.log_probs(student).exp()
    exact, agreement = divergence(teacher, head, student, head)
    torch.testing.assert_close(exact, (p * (p / q).log()).sum(-1))
    assert torch.equal(agreement.bool(), p.argmax(-1) == q.argmax(-1))
    torch.testing.assert_close(
        distillation_loss(teacher, head, student, head, 256), exact, atol=1e-4, rtol=1e-4
    )
    p, order = p.sort(descending=True)
    p, q = (torch.cat([x[:, :3], x[:, 3:].sum(-1, keepdim=True)], -1) for x in (p, q.gather(-1, order)))
    bucketed = distillation_loss(teacher, head, student, head, 3)
    torch.testing.assert_close(bucketed, (p * (p / q).log()).sum(-1), atol=1e-3, rtol=1e-3)


def test_warmup_then_cosine():
    assert [warmup_cosine(step, 2, 6) for step in range(6)] == pytest.approx(
        [0.5, 1, 1, 0.8536, 0.5, 0.1464], abs=1e-4
    )
