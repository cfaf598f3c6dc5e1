import pytest
import torch

from kvpop.kernels import random_draws, random_lifetimes, random_streams
from kvpop.kernels.random import reference


def test_streams_differ_by_seed_layer_and_head():
    seeds = (0, 1, -1, 2**64, 10**5000)
    streams = torch.cat([random_streams(seed, layer, 4) for seed in seeds for layer in range(3)])
    assert len(streams.unique()) == len(streams)
    assert random_streams(7, 2, 3).equal(random_streams(7, 2, 8)[:3])


def test_draws_of_a_round_are_uniform_and_never_tie():
    draws = random_draws(random_streams(0, 0, 1), 5, torch.arange(2**19))
    assert len(draws.unique()) == len(draws)
    assert draws.min() >= 0 and draws.max() < 2**32
    shares = (draws >> 28).bincount() / len(draws)
    torch.testing.assert_close(shares, torch.full((16,), 1 / 16), atol=2e-3, rtol=0)


def test_draws_are_uncorrelated_along_every_axis():
    counting = torch.arange(64)
    draws = random_draws(random_streams(0, 0, 64)[:, None, None], counting[:, None], counting) / 2**32 - 0.5
    for axis in range(3):
        assert abs(12 * (draws * draws.roll(1, axis)).mean()) < 0.01


def test_draws_trace_as_one_graph(device):
    arguments = (random_streams(0, 0, 3)[:, None], torch.tensor(9), torch.arange(-1, 9, dtype=torch.int32))
    traced = torch.compile(random_draws, fullgraph=True, backend="eager")
    assert traced(*(tensor.to(device) for tensor in arguments)).cpu().equal(random_draws(*arguments))


@pytest.mark.parametrize("expires", [False, True])
@pytest.mark.parametrize("protected", [0, 5, 10_000])
def test_matches_the_twin(path, protected, expires, make_expiry):
    length, slots, window = path.pick(cpu=(400, 90, 8), interpreter=(26, 9, 3), cuda=(2500, 1056, 32))
    positions = torch.randint(1, 3, (2, length, 2)).cumsum(1).int().transpose(1, 2) - 1
    streams = random_streams(3, 1, 2)
    expiry = make_expiry(positions.shape, slots + slots // 2) if expires else None
    found = path.kernel("random_lifetimes")(
        positions.to(path.device),
        streams,
        protected,
        slots,
        window,
        expiry.to(path.device) if expires else None,
    )
    expected = reference.random_lifetimes(positions, streams, protected, slots, window, expiry)
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize(
    ("length", "slots", "window"), [(1, 4, 2), (4, 4, 2), (5, 4, 2), (9, 1, 0), (40, 33, 1)]
)
def test_edges_of_the_budget(path, length, slots, window):
    positions, streams = torch.arange(length, dtype=torch.int32)[None, None], random_streams(0, 0, 1)
    found = path.kernel("random_lifetimes")(positions.to(path.device), streams, 0, slots, window)
    assert found.cpu().equal(reference.random_lifetimes(positions, streams, 0, slots, window))


def test_survival_follows_the_geometric_law():
    heads, length, protected, candidates, window = 64, 2000, 4, 15, 3
    slots = protected + candidates + window
    positions = torch.arange(length, dtype=torch.int32).expand(1, heads, length)
    ends = random_lifetimes(positions, random_streams(0, 0, heads), protected, slots, window)
    assert (ends[..., :protected] == length).all()
    rounds_survived = (ends - positions - window)[..., slots:-100]
    for rounds in (1, 2, 5, 15, 40, 80):
        share = (rounds_survived >= rounds).float().mean()
        assert share == pytest.approx((candidates / (candidates + 1)) ** rounds, abs=0.005)
