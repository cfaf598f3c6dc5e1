import torch

from kvpop.kernels import random_draws, random_streams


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
