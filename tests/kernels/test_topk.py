import math
import random

import pytest
import torch

from kvpop import kernels
from kvpop.errors import KvpopError
from kvpop.kernels.topk import reference


def brute_force(priorities, slots, window, expiry):
    length = len(priorities)
    ends, cutoffs, held = [min(end, length) for end in expiry], [], []
    for now in range(length):
        held = [token for token in held if expiry[token] > now] + ([now - window] if now >= window else [])
        held.sort(key=lambda token: (priorities[token], token), reverse=True)
        if len(held) > slots - window:
            ends[held.pop()] = now
        cutoffs.append(held[-1] if len(held) == slots - window else -1)
    return [ends, cutoffs]


def check_against_brute_force(running_topk, device, trials, make_expiry):
    rng = random.Random(0)
    for trial in range(trials):
        length, window = rng.choice([1, 2, 16, 17, rng.randint(3, 50)]), rng.randint(0, 4)
        slots = window + rng.randint(1, 8)
        levels = [-math.inf, math.inf, 0.0, -0.0, *(rng.random() for _ in range(rng.choice([0, 2, 50])))]
        priorities = rng.choices(levels, k=length)
        expiry = make_expiry((1, 1, length), window + rng.randint(1, 16)) if trial % 2 else None
        found = running_topk(
            torch.tensor([[priorities]], dtype=torch.float64, device=device),
            slots,
            window,
            None if expiry is None else expiry.to(device),
        )
        limits = [length] * length if expiry is None else expiry.flatten().tolist()
        assert [field.flatten().tolist() for field in found] == brute_force(priorities, slots, window, limits)


def test_twin_matches_a_brute_force_sort(make_expiry):
    check_against_brute_force(reference.running_topk, "cpu", 100, make_expiry)


def test_matches_a_brute_force_sort(path, make_expiry):
    trials = path.pick(cpu=500, interpreter=24, cuda=500)
    check_against_brute_force(path.kernel("running_topk"), path.device, trials, make_expiry)


@pytest.mark.parametrize("expires", [False, True])
@pytest.mark.parametrize("uneven", [False, True])
def test_matches_the_twin(path, expires, uneven, make_expiry):
    length, slots, window = path.pick(cpu=(600, 70, 8), interpreter=(40, 9, 3), cuda=(4100, 512, 32))
    priorities = torch.randn(2, length, 2).round(decimals=1).transpose(1, 2)
    expiry = make_expiry(priorities.shape, 2 * slots) if expires else None
    slots = (slots, slots // 2) if uneven else slots
    found = path.kernel("running_topk")(
        priorities.to(path.device), slots, window, expiry.to(path.device) if expires else None
    )
    expected = reference.running_topk(priorities, slots, window, expiry)
    torch.testing.assert_close(found, expected, check_device=False)


def test_fp64_priorities_keep_their_precision(path):
    priorities = 1 - 1e-12 * torch.arange(6, dtype=torch.float64, device=path.device)
    ends = path.kernel("running_topk")(priorities[None, None].requires_grad_(), 3, 1).ends
    assert ends.flatten().tolist() == [6, 6, 3, 4, 5, 6]


def test_a_budget_within_the_window_is_refused():
    with pytest.raises(KvpopError, match="window < slots"):
        kernels.running_topk(torch.zeros(1, 1, 8), 4, 4)


def test_other_devices_are_refused():
    with pytest.raises(KvpopError, match="no kernels for 'meta'"):
        kernels.running_topk(torch.zeros(1, 1, 8, device="meta"), 4, 2)
