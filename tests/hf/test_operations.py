"""What a call asks of the device, counted: each operation is a launch on a GPU, and each read-back a wait."""

from collections import Counter

import pytest
import torch
from support import attach, feed, tokens, untrained_export
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvpop.hf.tiny import tiny_model

READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "is_nonzero", "equal"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.largest_new = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names[func.overloadpacket.__name__] += 1
        if not (func.is_view or func._schema.is_mutable):
            sizes = [each.nbytes for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            self.largest_new = max([self.largest_new, *sizes])
        return result


@torch.no_grad()
def operations(model, width, rows=1, padded=False, **arguments):
    text = tokens(width, rows=rows)
    mask = torch.arange(width) >= torch.arange(rows)[:, None] % 2 * (1 + torch.arange(rows)[:, None])
    with Operations() as counted:
        model(text, attention_mask=mask if padded else None, logits_to_keep=1, **arguments)
    return counted


def shares(layers, heads, distinct):
    return [[1 + (layer + head) % distinct for head in range(heads)] for layer in range(layers)]


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("kind", ["mlp", "mlstm", "random"])
def test_operations_grow_neither_with_rows_nor_with_uneven_heads(kind, width, tmp_path):
    model, counts = tiny_model(num_attention_heads=8, num_key_value_heads=8), set()
    policy = kind if kind == "random" else untrained_export(model, kind, tmp_path)
    for rows, distinct in [(2, 1), (9, 1), (2, 2), (9, 8)]:
        with attach(model, policy, allocation=shares(2, 8, distinct)) as cache:
            cache.prefill(tokens(70, rows=rows))
            counts.add(operations(model, width, rows, padded=True, **cache.as_argument()).names.total())
    assert len(counts) == 1


def test_a_chunk_of_36_layers_of_8_heads_takes_at_most_three_times_the_dense_operations(tmp_path):
    model = tiny_model("qwen3", num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8)
    with torch.no_grad():
        dense = operations(model, 128, past_key_values=model(tokens(128)).past_key_values).names.total()
    with attach(model, untrained_export(model, "mlp", tmp_path), 64, allocation=shares(36, 8, 8)) as cache:
        cache.prefill(tokens(128))
        ours = operations(model, 128, **cache.as_argument()).names
    print(f"{ours.total()} operations, dense {dense}")
    assert ours.total() <= 3 * dense
    assert not READ_BACK & set(ours)


@pytest.mark.parametrize("padded", [False, True])
def test_a_step_reads_nothing_back_and_makes_nothing_the_size_of_a_layer(model, policy, padded):
    with attach(model, policy, 2048, allocation=shares(2, 2, 2)) as cache:
        cache.prefill(tokens(2100, rows=2))
        counted = operations(model, 1, 2, padded, **cache.as_argument())
    assert not READ_BACK & set(counted.names)
    assert counted.largest_new < cache.nbytes / 100


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_a_compiled_step_allocates_nothing_the_size_of_the_cache(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    torch._dynamo.reset()
    with attach(model, untrained_export(model, "mlstm", tmp_path), 2048) as cache:
        cache.prefill(tokens(2100))
        expected, step = feed(model, cache.fork(), tokens(2), 1), torch.compile(model, fullgraph=True)
        step(tokens(2)[:, :1].clone(), **cache.as_argument())
        with torch.profiler.profile(profile_memory=True) as profile:
            logits = step(tokens(2)[:, 1:].clone(), **cache.as_argument()).logits
    torch.testing.assert_close(logits, expected[:, 1:], atol=1e-4, rtol=0)
    sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
    assert 0 < max(sizes) < cache.nbytes / 20


@pytest.mark.parametrize("name", ["tova", "snapkv", "rkv", "vase", "random"])
def test_a_baseline_with_an_interval_touches_one_slot_a_step_between_rounds(model, name):
    with attach(model, f"{name}:interval=16", 512) as cache:
        cache.prefill(tokens(513))
        for _ in range(15):
            before = cache.positions(0)
            assert operations(model, 1, **cache.as_argument()).largest_new < cache.nbytes / 20
            # The new token's slot, and the one that the window's oldest moves to.
            assert ((cache.positions(0) != before).sum(-1) == 2).all()
        assert (cache.positions(0) >= 0).all()
