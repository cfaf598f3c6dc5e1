import pytest
import torch

from kvpop.kernels import victim_slot
from kvpop.kernels.victim import reference

PRIORITIES = [-9.0, 3.0, 1.0, 1.0, 2.0, -9.0]


@pytest.mark.parametrize("choose", [victim_slot, reference.victim_slot])
@pytest.mark.parametrize(
    ("positions", "horizon", "victim"),
    [
        pytest.param([0, 1, 5, 4, 6, 9], None, 3, id="the older of the worst that are not safe"),
        pytest.param([0, 1, 5, 4, -1, -1], None, 4, id="the first empty slot"),
        pytest.param([7, 2, 5, 4, 6, 9], 8, 1, id="a token past the horizon"),
    ],
)
def test_which_slot_goes(device, choose, positions, horizon, victim):
    priorities = torch.tensor([[PRIORITIES]], dtype=torch.float64, device=device)
    rest = (torch.tensor([[row]], dtype=torch.int32, device=device) for row in (positions, [10], [1]))
    assert choose(priorities, *rest, 2, horizon).tolist() == [[[victim]]]


@pytest.mark.parametrize("horizon", [None, 25])
def test_the_cpu_path_matches_the_twin(horizon):
    rows, heads, slots = 200, 3, 8
    priorities = torch.tensor([-torch.inf, 0, 1, torch.inf]).double()[torch.randint(4, (rows, heads, slots))]
    positions = torch.rand(rows, heads, 30).argsort(-1)[..., :slots].int()
    positions[::3, :, 5:], positions[:, 0, 7:] = -1, torch.iinfo(torch.int32).max
    now, protected = torch.randint(30, 34, (rows, 1, 1)).int(), torch.randint(30, (rows, 1, 1)).int()
    arguments = (priorities, positions, now, protected, 6, horizon)
    assert torch.equal(victim_slot(*arguments), reference.victim_slot(*arguments))
