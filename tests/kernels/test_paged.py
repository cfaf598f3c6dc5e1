from itertools import accumulate, product
from types import SimpleNamespace

import pytest
import torch

from kvpop import kernels
from kvpop.bench.samples import dirty_layer, requests_of
from kvpop.kernels import (
    EMPTY,
    Attention,
    Quantizer,
    Rope,
    Smoothing,
    random_streams,
    running_topk,
)
from kvpop.kernels.paged import reference

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
PAGES, GROUP, WINDOW = [2, 0], 3, 4
# Each call's tokens for the two requests.
CALLS = [(3, 14), (1, 1), (0, 1), (19, 1), (1, 0), (0, 6), (1, 1)]


def cached_tokens(layer):
    """List, by request and head, each token's key, value, priority and position, oldest first."""
    found = []
    for page, head in product(PAGES, range(len(layer.slots.sizes))):
        fields = {name: view.cpu() for name, view in layer.head_fields(page, head).items()}
        if quantizer := layer.slots.quantizer:
            keys, values = quantizer.dequantize(fields.pop("codes"), fields.pop("scales"))
            fields["keys"] = torch.cat([fields["keys"].float(), keys])
            fields["values"] = torch.cat([fields["values"].float(), values])
        positions = fields["positions"]
        order = positions.argsort()[(positions == EMPTY).sum() :]
        found.append({name: field[order] for name, field in fields.items()})
    return found


def check(path, calls=CALLS, sizes=(7, 12), dtype=torch.float32, dim=16, group=GROUP, delay=0, **settings):
    """Drive the same calls through `path` and the twin, from dirty pages."""
    attention = Attention(
        0.3, *(settings.pop(name, None) for name in ("sliding_window", "softcap", "sink_logits"))
    )
    window, seen, layers = settings.pop("window", WINDOW), [0, 0], []
    quantizer, period = settings.pop("quantizer", None), settings.pop("period", None)
    for device in (path.device, "cpu"):
        like = torch.zeros(dim, dtype=dtype, device=device)
        own = Attention(*(each.to(device) if torch.is_tensor(each) else each for each in attention))
        # The last quarter of the dimensions does not turn.
        own = own._replace(rope=period and Rope(0.5 ** torch.arange(dim * 3 // 8, device=device), period))
        moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in settings.items()}
        layers.append(dirty_layer(3, list(sizes), window, like, own, quantizer)._replace(**moved))
    untouched = layers[0].pages[1].clone()
    for counts in calls:
        # One more token, which belongs to no request.
        vectors = [torch.randn(sum(counts) + 1, len(sizes) * n, dim).to(dtype) for n in (group, 1, 1)]
        if quantizer:
            # Sums of these are exact in any order, so that no number is rounded up here and down there.
            vectors[1:] = [(each * 16).round() / 16 for each in vectors[1:]]
        # Few values, so that many tie.
        priorities = torch.randint(-2, 3, (len(sizes), sum(counts) + 1)).to(
            layers[1].view("priorities").dtype
        )
        results = []
        for layer, kernel in zip(layers, (path.kernel, lambda name: getattr(reference, name)), strict=True):
            device = layer.pages.device
            # Slices of one tensor, as a server has them.
            query, keys, values = (
                torch.cat(vectors, 1).to(device).split([each.shape[1] for each in vectors], 1)
            )
            requests = requests_of(PAGES, counts, seen, 2, device)._replace(steps=counts[0] > counts[1] == 1)
            arguments = (
                layer,
                requests,
                query,
                keys,
                values,
                torch.zeros_like(query),
            )
            if max(counts) == 1:
                ends = kernel("paged_step")(*arguments)
                before = layer.pages.clone()
                again = torch.zeros_like(query)
                frozen = layer._replace(eviction="frozen")
                kernel("paged_step")(frozen, arguments[1], query, values, keys, again)
                assert torch.equal(again, arguments[-1]) and torch.equal(layer.pages, before)
            else:
                ends = kernel("paged_chunk")(*arguments, priorities.to(device), delay)
                ends = ends[:, : sum(counts) - requests.steps].tolist()
            results.append((arguments[-1].float().cpu(), ends, cached_tokens(layer)))
        seen = [sum(pair) for pair in zip(seen, counts, strict=True)]
        torch.testing.assert_close(results[0][0], results[1][0], atol=TOLERANCES[dtype], rtol=0)
        assert results[0][1] == results[1][1]
        torch.testing.assert_close(results[0][2], results[1][2], atol=0, rtol=0, equal_nan=True)
    assert torch.equal(layers[0].pages[1], untouched)


@pytest.fixture(autouse=True)
def small_tiles(request, monkeypatch):
    """Fewer programs for Triton's interpreter, and more than one tile for each."""
    if "path" in request.fixturenames and request.getfixturevalue("path").name == "interpreter":
        for name, value in {"_MOST_SPLITS": 2, "_SCANNED": 4, "_JOINERS": 4}.items():
            monkeypatch.setattr(f"kvpop.kernels.paged.gpu.{name}", value)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"delay": WINDOW - 1},
        {"window": 1},
        {"streams": random_streams(3, 1, 2)},
        {"streams": random_streams(3, 1, 2), "sliding_window": 12},
        {"sliding_window": 12, "delay": 2},
        {"sliding_window": 4, "sizes": (4, 4)},
        {"sliding_window": 9, "sizes": (9, 9), "delay": 1},
        {"eviction": "gated", "sizes": (26, 26)},
        {"eviction": "gated", "sizes": (9, 9), "sliding_window": 9},
        {"eviction": "rounds", "sizes": (26, 26), "sliding_window": 9},
        {"softcap": 0.8, "sink_logits": torch.linspace(-3, 3, 2 * GROUP)},
        {"quantizer": Quantizer(4, 2)},
        {"quantizer": Quantizer(8, 1), "delay": 2, "softcap": 0.8},
        {"quantizer": Quantizer(4, 0), "streams": random_streams(3, 1, 2), "sliding_window": 12},
        {"quantizer": Quantizer(4, 0), "sliding_window": 4, "sizes": (4, 4)},
        {"quantizer": Quantizer(4, 0), "sliding_window": 9, "sizes": (9, 9)},
        {"period": 6},
        {"period": 10, "sliding_window": 12, "window": 7},
        {"period": 8, "quantizer": Quantizer(4, 2)},
    ],
    ids=lambda settings: ",".join(settings) or "default",
)
def test_matches_the_twin(path, settings):
    check(path, **settings)


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        *((dtype, {}) for dtype in TOLERANCES),
        (torch.float32, {"quantizer": Quantizer(8, 0), "period": 32}),
        (torch.bfloat16, {"quantizer": Quantizer(4, 0), "period": 32}),
    ],
    ids=str,
)
def test_many_tiles_in_each_dtype(path, dtype, settings):
    path.require(dtype)
    calls = path.pick(
        cpu=[(150, 70), (1, 1), (65, 130)], interpreter=[(40, 9), (1, 1)], cuda=[(700, 70), (1, 1), (65, 600)]
    )
    check(
        path,
        calls,
        path.pick(cpu=(5, 140), interpreter=(5, 36), cuda=(5, 600)),
        dtype,
        dim=24,
        group=path.pick(cpu=7, interpreter=1, cuda=20),
        **settings,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dim", [2, 64, 80, 256])
def test_head_dims_that_fill_the_cpus_vectors_or_do_not(dim, dtype):
    check(
        SimpleNamespace(device="cpu", kernel=lambda name: getattr(kernels, name)),
        CALLS[:2],
        dtype=dtype,
        dim=dim,
    )


@pytest.mark.parametrize("dim", [80, 128])
def test_quantized_vectors_of_several_hadamard_blocks(path, dim):
    check(path, [(3, 14), (1, 1)], dim=dim, group=1, quantizer=Quantizer(4, 2))


def test_requests_that_take_turns_at_the_scratch_match_the_twin(path, monkeypatch):
    if path.name == "cpu":
        pytest.skip("The CPU's kernels copy nothing out")
    monkeypatch.setattr("kvpop.kernels.paged.gpu._MOST_SCRATCH_BYTES", 1)
    check(path, [(9, 14), (5, 2)], quantizer=Quantizer(4, 2))


def first_call(sizes, length, priorities, attention=None, protected=0, **settings):
    """The ends `[H, length]` and the output of one request's first tokens, whose values are their positions."""
    values = torch.arange(float(length))[:, None, None].expand(-1, len(sizes), 2)
    layer = dirty_layer(1, sizes, WINDOW, values, attention or Attention(1.0))._replace(**settings)
    requests, out = requests_of([0], [length], [0], protected, "cpu"), torch.zeros(values.shape)
    return kernels.paged_chunk(layer, requests, 0 * values, values, values, out, priorities[0], 0), out[
        ..., 0
    ]


@pytest.mark.parametrize("sliding_window", [None, 60])
def test_lifetimes_are_those_of_training(sliding_window):
    priorities = torch.randint(9, (1, 2, 400)).double()
    expiry = sliding_window and torch.arange(400).expand(1, 2, -1) + sliding_window
    ends, _ = first_call([40, 40], 400, priorities, Attention(1.0, sliding_window))
    assert torch.equal(ends, running_topk(priorities, 40, WINDOW, expiry).ends[0])


def test_a_learned_sink_takes_its_share_and_a_soft_cap_bounds_the_logits():
    sink = Attention(1.0, sink_logits=torch.tensor([2.0]).log())
    _, out = first_call([9], 3, torch.zeros(1, 1, 3).double(), sink)
    torch.testing.assert_close(out[:, 0], torch.tensor([0, 1 / 4, 3 / 5]))
    weights = Attention(1.0, softcap=1.0).weights(torch.tensor([[[1e3, -1e3]]]), torch.tensor([True, True]))
    torch.testing.assert_close(weights.flatten(), torch.tensor([1.0, -1.0]).softmax(0))


def test_random_survival_follows_the_geometric_law():
    heads, length, protected, candidates = 64, 2000, 4, 15
    slots, unscored = protected + candidates + WINDOW, torch.zeros(1, heads, length).double()
    ends, _ = first_call(
        [slots] * heads, length, unscored, None, protected, streams=random_streams(0, 0, heads)
    )
    assert (ends[:, :protected] == length).all()
    rounds_survived = (ends - torch.arange(length) - WINDOW)[:, slots:-100]
    for rounds in (1, 2, 5, 15, 40, 80):
        share = (rounds_survived >= rounds).float().mean()
        assert share == pytest.approx((candidates / (candidates + 1)) ** rounds, abs=0.005)


@pytest.mark.parametrize(("dim", "period"), [(16, None), (24, 10), (80, 32)])
def test_smoothing_gives_keys_with_a_large_bias_the_attention_of_full_precision(path, dim, period):
    """8 bits, so that the outputs are close whichever way a number on the edge between two levels goes."""
    rope = Rope(0.5 ** torch.arange(dim * 3 // 8), period or 2**20)
    means = 300 * torch.randn(2, dim)
    factors = torch.rand(2, dim) + 0.5
    smoothing = Smoothing.of(factors, means, rope.frequencies)
    calls = [20, 1, 1, 70 if path.name == "cpu" else 5, 1]
    length = sum(calls)
    keys = torch.randn(length, 2, dim) + rope.rotated(
        means.expand(length, -1, -1), torch.arange(length)[:, None] % rope.period
    )
    # Small, so that the bias leaves more than one token any weight.
    query = torch.randn(length, 2 * GROUP, dim) * 0.01
    values = torch.randn(length, 2, dim)

    def attended(kernel, device, quantizer, smoothing=None):
        own = Rope(rope.frequencies.to(device), period) if period else None
        attention = Attention(0.3, rope=own, smoothing=smoothing and Smoothing(smoothing.table.to(device)))
        layer = dirty_layer(1, [length, length + 3], WINDOW, keys.to(device), attention, quantizer)
        outputs = []
        for count, seen in zip(calls, accumulate(calls, initial=0), strict=False):
            vectors = [each[seen : seen + count].to(device) for each in (query, keys, values)]
            arguments = (
                layer,
                requests_of([0], [count], [seen], 2, device),
                *vectors,
                torch.zeros_like(vectors[0]),
            )
            if count == 1:
                kernel("paged_step")(*arguments)
            else:
                kernel("paged_chunk")(*arguments, layer.view("priorities").new_zeros(2, count), 0)
            outputs.append(arguments[-1].cpu())
        return torch.cat(outputs), key_errors(layer)

    def key_errors(layer):
        if not layer.slots.quantizer:
            return None
        fields = {name: view.cpu() for name, view in layer.head_fields(0, 1).items()}
        positions = fields["positions"][len(fields["keys"]) :]
        dequantized = layer.slots.quantizer.dequantize(fields["codes"], fields["scales"])[0]
        if layer.attention.smoothing:
            dequantized = smoothing.of_heads(1).restored(dequantized, positions % rope.period)
        return (dequantized - keys[positions, 1])[positions != EMPTY]

    def twin(name):
        return getattr(reference, name)

    expected, _ = attended(twin, "cpu", Quantizer(8, 2), smoothing)
    found, errors = attended(path.kernel, path.device, Quantizer(8, 2), smoothing)
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(found, attended(twin, "cpu", None)[0], atol=4e-2, rtol=0)
    assert errors.abs().max() < 0.03 < 1 < attended(twin, "cpu", Quantizer(8, 2))[1].abs().max()
