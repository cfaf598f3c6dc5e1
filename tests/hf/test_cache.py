"""Forward calls through the cache."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import (
    BUDGET,
    WINDOW,
    assert_close,
    attach,
    feed,
    greedy,
    held,
    masked_logits,
    tokens,
    visibility,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import kvpop
from kvpop import KvpopError
from kvpop.hf.tiny import tiny_model


def test_a_budget_above_the_sequence_is_the_dense_model(model, policy):
    prompt = tokens(40)
    dense_tokens, dense_logits = greedy(model, None, prompt)
    with attach(model, policy, 64) as cache:
        output, logits = greedy(model, cache, prompt)
    assert torch.equal(output, dense_tokens)
    assert_close(logits, dense_logits)


def test_every_length_matches_the_reference(model, policy):
    text = tokens(1025)
    stepwise, seen = visibility(model, policy, text)
    expected = masked_logits(model, text, seen)
    assert_close(stepwise, expected)
    assert seen.sum(-1).max() == BUDGET
    for length in (1, BUDGET - 1, BUDGET, BUDGET + 1, 2 * BUDGET + 1, 127, 129, 1025):
        with attach(model, policy) as cache:
            assert_close(feed(model, cache, text[:, :length], length), expected[:, :length])
            assert cache.get_seq_length() == length
            assert held(cache) == [
                [[h.nonzero()[:, 0].tolist() for h in layer]] for layer in seen[:, :, length - 1]
            ]


def test_chunking_changes_nothing(policy, device):
    model, text, results = tiny_model().to(device), tokens(150, rows=2, device=device), []
    for sizes in (150, [3, 1, 2, 40, 1, 1, 7, 95], 1):
        with attach(model, policy) as cache:
            results.append((feed(model, cache, text, sizes), held(cache)))
    for logits, positions in results[1:]:
        assert positions == results[0][1]
        assert_close(logits, results[0][0])


@pytest.mark.parametrize("size", [1, 7, 100])
@torch.no_grad()
def test_padding_anywhere_is_skipped(model, policy, size):
    text = tokens(100, rows=3)
    mask = torch.rand(3, 100, generator=torch.Generator().manual_seed(0)) > 0.3
    mask[0, :20] = mask[1, -20:] = False
    with attach(model, policy) as cache:
        parts = [
            model(text[:, at : at + size], attention_mask=mask[:, : at + size], **cache.as_argument()).logits
            for at in range(0, 100, size)
        ]
        together = held(cache)
        for row in range(3):
            cache.reset()
            assert_close(
                torch.cat(parts, 1)[row, mask[row]], feed(model, cache, text[row, mask[row]][None], 100)[0]
            )
            assert [layer[row] for layer in together] == [layer[0] for layer in held(cache)]


def test_the_budget_is_what_is_held(model, policy):
    logits = {}
    for budget in (64, 256):
        with attach(model, policy, budget) as cache:
            logits[budget] = feed(model, cache, tokens(600), 600)
            assert cache.positions(1).shape == (1, 2, budget)
            assert all(len(set(head)) == budget for layer in held(cache) for head in layer[0])
            assert all(head[:4] == [0, 1, 2, 3] for head in held(cache)[0][0])
            assert all(head[-WINDOW:] == list(range(600 - WINDOW, 600)) for head in held(cache)[0][0])
    assert (logits[64] - logits[256]).abs().max() > 0.01


def owned_tensors(cache):
    held = cache._session.sequences
    return [*held.rows, *(engine.pool.pages for engine in held.engines)]


def test_nbytes_is_what_the_tensors_occupy_for_kv_heads_alone(model, policy, trained):
    with attach(model, policy) as cache:
        feed(model, cache, tokens(50, rows=3), 50)
        addresses = [tensor.data_ptr() for tensor in owned_tensors(cache)]
        feed(model, cache, tokens(50, rows=3), [1, 1, 48])
        tensors = owned_tensors(cache)
    heads = 2 * 2  # Layers, KV heads.
    # The memory's three fields each fill whole cache lines.
    memory = (heads * 8 * 9 * 4 + 64 + 128) * (policy == trained["mlstm"])
    assert cache.nbytes == 3 * (heads * BUDGET * (2 * 16 * 4 + 8 + 4) + memory + 6 * 8)
    assert cache.nbytes == sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert addresses == [tensor.data_ptr() for tensor in tensors]


def test_prefill_is_one_call(model, policy):
    text = tokens(100)
    with attach(model, policy, protect_prompt=True) as cache:
        expected, positions = feed(model, cache, text, [21, 79]), held(cache)
        cache.reset()
        assert_close(cache.prefill(text[:, :21], chunk_size=5), expected[:, 20])
        assert_close(cache.prefill(text[:, 21:], chunk_size=13), expected[:, -1])
        assert held(cache) == positions
    assert all(head[:21] == list(range(21)) for layer in positions for head in layer[0])


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.nbytes = max(
            [self.nbytes, *(t.nbytes for t in tree_leaves(result) if isinstance(t, torch.Tensor))]
        )
        return result


@pytest.mark.parametrize("entry", ["prefill", "generate"])
def test_a_long_prompt_needs_no_larger_tensor(model, policy, entry):
    largest = []
    for length in (2 * 1024, 10 * 1024):
        with attach(model, policy, 512) as cache, LargestTensor() as mode:
            cache.prefill(tokens(length)) if entry == "prefill" else greedy(model, cache, tokens(length), 1)
        largest.append(mode.nbytes)
    assert largest[1] <= 1.3 * largest[0]


def test_a_protected_prompt_must_fit(model, policy):
    with attach(model, policy, protect_prompt=True) as cache:
        for call in (
            lambda text: feed(model, cache, text, 99),
            cache.prefill,
            lambda text: greedy(model, cache, text),
        ):
            with pytest.raises(
                KvpopError, match=r"prompt of 25 tokens .* budget of 32.* at least 33.*protect_prompt"
            ):
                call(tokens(25))
        feed(model, cache, tokens(60), [24, 36])
        assert held(cache)[0][0][0] == [*range(24), *range(52, 60)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(policy, dtype, device):
    model = tiny_model(dtype=dtype).to(device)
    with attach(model, policy) as cache:
        logits = feed(model, cache, torch.full((1, 90), 7, device=device), [70, *[1] * 20])
    assert logits.isfinite().all()
    assert cache._session.sequences.heads("keys", 0)[0].dtype == dtype
    assert cache._session.sequences.heads("priorities", 0)[0].dtype == torch.float64


@pytest.mark.parametrize("score", [0.0, torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("sizes", [80, 1])
def test_ties_go_to_the_newer_token(model, score, sizes):
    class Constant(kvpop.Policy):
        def score(self, tokens):
            return torch.full(tokens.positions.shape, score)

    with attach(model, Constant()) as cache:
        feed(model, cache, tokens(80), sizes)
        assert held(cache)[1][0][1] == [0, 1, 2, 3, *range(52, 80)]


def test_position_one_million(model, policy):
    results = []
    for sizes in (60, 1):
        with attach(model, policy) as cache:
            feed(model, cache, tokens(40), 40)
            # A multiple of the window, so that each of its tokens stays in its slot of the ring.
            positions = cache._session.sequences.engines[0].pool.view("positions")
            positions.add_(999_960 * (positions >= 4))
            cache._session.sequences.rows.lengths.fill_(1_000_000)
            assert feed(model, cache, tokens(60), sizes).isfinite().all()
            results.append(held(cache))
    assert results[0] == results[1]
    assert results[0][0][0][0][-1] == 1_000_059


def test_a_saved_document_answers_questions_in_another_process(model, trained, tmp_path):
    policies = [*map(str, trained.values()), "random"]
    document, questions = tokens(200), tokens(9, seed=1, rows=3)
    expected = []
    for index, policy in enumerate(policies):
        with attach(model, policy) as cache:
            for question in questions:
                cache.reset()
                expected.append(greedy(model, cache, torch.cat([document, question[None]], 1))[0].tolist())
            cache.reset()
            cache.prefill(document)
            cache.save(tmp_path / f"{index}.safetensors")
    script = f"""
import sys; sys.path[:0] = {sys.path!r}
import torch; from support import *; from kvpop.hf.tiny import tiny_model
model, answers = tiny_model(), []
for index, policy in enumerate({policies!r}):
    with attach(model, policy) as cache:
        for question in tokens(9, seed=1, rows=3):
            cache.load(f"{{index}}.safetensors")
            answers.append(greedy(model, cache, torch.cat([tokens(200), question[None]], 1))[0].tolist())
print(answers)
"""
    answers = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert answers.stdout.strip() == str(expected)


def test_a_saved_cache_is_tied_to_model_and_policy(model, trained, tmp_path):
    path = tmp_path / "cache.safetensors"
    with attach(model, "random") as cache:
        cache.prefill(tokens(50))
        cache.save(path)
    for other, policy, settings, cause in [
        (tiny_model(seed=1), "random", {}, "fingerprint"),
        (tiny_model(dtype=torch.bfloat16), "random", {}, "dtype"),
        (model, trained["mlp"], {}, "policy Random.* policy mlp"),
        (model, "random", {"seed": 1}, "seed=0.*seed=1"),
        (model, "random", {"budget": 40}, "budget 32.*budget 40"),
    ]:
        with attach(other, policy, **settings) as cache:
            cache.prefill(tokens(5))
            with pytest.raises(KvpopError, match=cause):
                cache.load(path)
            assert cache.get_seq_length() == 5
    with safe_open(path, "pt") as file:
        save_file(load_file(path), tmp_path / "newer", {**file.metadata(), "format_version": "99"})
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    with attach(model, "random") as cache:
        for name, cause in [("newer", "version 99"), ("cut", "truncated"), ("absent", "missing")]:
            with pytest.raises(KvpopError, match=f"{name}.*{cause}"):
                cache.load(tmp_path / name)


@pytest.mark.parametrize("fork", [kvpop.FixedCache.fork, copy.deepcopy])
def test_a_fork_goes_its_own_way(model, policy, fork):
    with attach(model, policy) as cache:
        assert fork(cache).nbytes == 0
        cache.prefill(tokens(50))
        twin = fork(cache)
        first = feed(model, twin, tokens(9, seed=1), 1)
        assert (cache.get_seq_length(), twin.get_seq_length(), twin.nbytes) == (50, 59, cache.nbytes)
        assert torch.equal(feed(model, cache, tokens(9, seed=1), 1), first)


def test_a_second_thread_is_refused_and_the_first_call_stays_whole(model):
    errors = []

    def intrude(*_):
        with ThreadPoolExecutor(1) as other:
            for call in (
                lambda: model(tokens(3), **cache.as_argument()),
                lambda: greedy(model, cache, tokens(60)),
                lambda: cache.prefill(tokens(3)),
                cache.reset,
                cache.fork,
            ):
                errors.append(other.submit(call).exception())

    with attach(model, "random") as cache:
        expected = feed(model, cache.fork(), tokens(50), 50)
        with model.model.layers[1].register_forward_pre_hook(intrude):
            assert torch.equal(feed(model, cache, tokens(50), 50), expected)
    assert all(isinstance(error, KvpopError) and "Another thread" in str(error) for error in errors)


def test_threads_with_a_fork_each_do_not_disturb_each_other(model, policy):
    with attach(model, policy) as cache, ThreadPoolExecutor(3) as threads:
        cache.prefill(tokens(50))

        def answer(seed):
            return feed(model, cache_of[seed], tokens(40, seed), [9, *[1] * 31])

        cache_of = [cache.fork() for _ in range(3)]
        together = list(threads.map(answer, range(3)))
        cache_of = [cache.fork() for _ in range(3)]
        assert all(torch.equal(together[seed], answer(seed)) for seed in range(3))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_an_attached_model_is_not_copied(model, duplicate):
    with attach(model, "random"), pytest.raises(KvpopError, match="copied or pickled"):
        duplicate(model)
    assert duplicate(model) is not None


@pytest.mark.parametrize("budget", [10**12, 10**30])
def test_a_budget_that_no_memory_holds_is_refused(model, budget):
    with pytest.raises(KvpopError, match="Lower"), attach(model, "random", budget) as cache:
        cache.prefill(tokens(5))


@pytest.mark.parametrize("chunk_size", [7, 100])
def test_prefill_returns_the_logits_of_each_rows_last_real_token(model, policy, chunk_size):
    text, lengths = tokens(60, rows=3), torch.tensor([5, 60, 43])
    with attach(model, policy) as cache:
        logits = cache.fork().prefill(text, torch.arange(60) < lengths[:, None], chunk_size)
        for row, length in enumerate(lengths):
            assert_close(logits[row], cache.fork().prefill(text[row : row + 1, :length])[0])


def test_any_grad_mode_works_and_keeps_no_graph(model, policy):
    with attach(model, policy) as cache:
        with torch.inference_mode():
            model(tokens(40), **cache.as_argument())
        for width in (1, 5):
            text = tokens(width)
            assert not model(text, **cache.as_argument()).logits.requires_grad
            assert not model.get_decoder()(text, **cache.as_argument()).last_hidden_state.requires_grad
        assert not any(tensor.requires_grad for tensor in owned_tensors(cache))
    assert model(text).logits.requires_grad


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("first", [True, False])
def test_autocast_may_change_between_calls(model, policy, first, width):
    text, sizes = tokens(10 + width), [10, width]
    with attach(model, policy) as cache:
        expected = feed(model, cache, text, sizes)[:, 10:]
        cache.reset()
        for part, enabled in zip(text.split(sizes, 1), (first, not first), strict=True):
            with torch.autocast("cpu", enabled=enabled):
                logits = model(part, **cache.as_argument()).logits
    torch.testing.assert_close(logits.float(), expected, atol=0.05 * float(expected.abs().max()), rtol=0)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_mask_with_other_rows_than_the_tokens_is_refused(model, rows):
    text, mask = tokens(9, rows=2), torch.ones(rows, 9, dtype=torch.int64)
    mask[:, 0] = 0
    with attach(model, "random") as cache:
        for call in (
            lambda: cache.prefill(text, mask),
            lambda: model(text, attention_mask=mask, **cache.as_argument()),
            lambda: greedy(model, cache, text, attention_mask=mask),
        ):
            with pytest.raises(KvpopError, match="attention_mask of shape"):
                call()
            assert cache.get_seq_length() == 0


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_decoding_is_one_static_graph(model, policy):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    text = tokens(50, rows=2)
    torch._dynamo.reset()
    with attach(model, policy) as cache:
        expected = feed(model, cache, text, 50)
        cache.reset()
        cache.prefill(text[:, :20])
        step = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
        logits = [step(text[:, at : at + 1].clone(), **cache.as_argument()).logits for at in range(20, 50)]
    assert_close(torch.cat(logits, 1), expected[:, 20:])
    assert len(graphs) == 1
    assert not [node for node in graphs[0].graph.nodes if str(node.target) in ("item", "tolist", "nonzero")]


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_replays_as_a_cuda_graph(policy):
    model, text = tiny_model().cuda(), tokens(80, device="cuda")
    with attach(model, policy) as cache:
        expected = feed(model, cache, text, 80)
        cache.reset()
        feed(model, cache, text[:, :22], [20, 1, 1])
        token, graph = text[:, 22:23].clone(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = model(token, **cache.as_argument()).logits
        for at in range(22, 80):
            token.copy_(text[:, at : at + 1])
            graph.replay()
            assert_close(logits[:, 0], expected[:, at])


def test_a_cache_above_the_limit_of_the_process_is_refused(model):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_AS)
    with attach(model, "streaming", None, memory="2GB") as cache:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, before[1]))
        try:
            with pytest.raises(KvpopError, match="memory that this process may have"):
                cache.prefill(tokens(5))
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
