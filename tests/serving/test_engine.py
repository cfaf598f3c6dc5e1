"""The real vLLM engine against `kvpop.attach`."""

import random
import weakref
from pathlib import Path

import pytest
import torch
from families import for_vllm
from serving.harness import (
    UNEVEN,
    assert_same,
    attached_replies,
    engine,
    metric,
    needs_vllm,
    saved_model,
    served_replies,
)
from support import BUDGET, WINDOW, tokens, untrained_export

import kvpop
from kvpop import KvpopError
from kvpop.data import load_corpus
from kvpop.export import Export, read_export, write_export
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.models import load_model, load_tokenizer
from kvpop.hf.tiny import tiny_model
from kvpop.policy import Allocation

pytestmark = needs_vllm
STEPS = 40
OWN_POLICY = '''
import kvpop

class Own(kvpop.Policy):
    """Reads every field, and mixes the heads."""

    def score(self, tokens):
        sizes = tokens.values.norm(dim=-1) - tokens.keys.norm(dim=-1).flip(1)
        return sizes + tokens.hidden[:, None, :, tokens.layer] + tokens.positions / 50
'''


def prompts_up_to(longest, count=12):
    lengths = [1, longest, *random.Random(0).choices(range(2, longest), k=count - 2)]
    return [tokens(length, seed)[0].tolist() for seed, length in enumerate(lengths)]


def settings_for(kind, model, folder):
    if kind == "own":
        (folder / "own.py").write_text(OWN_POLICY)
        kind = f"{folder / 'own.py'}:Own"
    elif kind in ("mlp", "mlstm"):
        kind = str(untrained_export(model, kind, folder / kind, Allocation.of(UNEVEN)))
    return {"policy": kind, "budget": BUDGET, "window": WINDOW}


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", "mlstm"),
        ("qwen3", "mlp"),
        ("qwen2", "random"),
        ("gemma3_text", "own"),
        ("mistral", "streaming"),
        ("phi3", "snapkv:interval=5"),
    ],
)
def test_chunked_preempted_and_cached_requests_equal_attach(family, kind, tmp_path):
    model, folder = saved_model(family, tmp_path / "model")
    settings, prompts = settings_for(kind, model, tmp_path), prompts_up_to(24 if kind == "random" else 200)
    expected = attached_replies(model, settings, prompts, STEPS)
    with engine(folder, settings, max_num_seqs=16) as llm:
        assert_same(served_replies(llm, prompts, STEPS, preempt_at=(3, 30, 45))[0], expected)
        assert metric(llm, "num_preemptions") >= len(prompts)
        served_replies(llm, prompts, 1)
        again, cached = served_replies(llm, prompts, STEPS)
        assert_same(again, expected)
        assert cached > 0 or kind == "random"
        # A later turn goes on from the state that a reply left behind.
        turns = [prompt + reply + [7, 8] for prompt, (reply, _) in zip(prompts, expected, strict=True)]
        if kind != "random":
            later, more_cached = served_replies(llm, turns, 5)
            assert_same(later, attached_replies(model, settings, turns, 5))
            assert more_cached > cached


@pytest.mark.parametrize(("family", "arguments"), [("llama", {"enforce_eager": False}), ("gemma3_text", {})])
def test_requests_past_the_trained_length_equal_attach(family, arguments, tmp_path):
    model, folder = saved_model(family, tmp_path / "model", max_position_embeddings=64)
    settings, prompts = settings_for("mlp", model, tmp_path), prompts_up_to(200)
    with engine(folder, settings, **arguments or {"max_model_len": None}) as llm:
        assert_same(served_replies(llm, prompts, STEPS)[0], attached_replies(model, settings, prompts, STEPS))


@pytest.mark.parametrize("key_bias", [0, 200])
def test_packed_pages_of_a_given_memory_equal_attach(key_bias, tmp_path):
    model, folder = saved_model("qwen2", tmp_path / "model")
    first = model.model.layers[0].self_attn
    first.q_proj.weight.data[::16] = 0
    first.k_proj.bias.data[::16] = key_bias
    model.save_pretrained(folder)
    prompts = prompts_up_to(200)
    settings = {"policy": "streaming", "memory": "20kB", "window": WINDOW}
    with engine(folder, settings, enforce_eager=not key_bias) as llm:
        served = served_replies(llm, prompts, 1)[0]

    def distance(**changes):
        attached = attached_replies(model, settings | changes, prompts, 1)
        return sum(abs(ours[1][0] - theirs[1][0]) for ours, theirs in zip(served, attached, strict=True))

    # Now and then a number on the edge between two levels goes the other way.
    assert distance() < distance(bits=8) / 5


def test_learned_scorers_at_4_bits_equal_attach(tmp_path):
    model, folder = saved_model("qwen3", tmp_path / "model")
    settings = settings_for("mlp", model, tmp_path) | {"budget": 32, "window": 8, "bits": 4}
    # Few tokens, since now and then a number on the edge between two levels goes the other way.
    prompts = [tokens(length, seed)[0].tolist() for seed, length in enumerate((1, 70, 33, 9, 50))]
    with engine(folder, settings) as llm:
        assert_same(served_replies(llm, prompts, 8)[0], attached_replies(model, settings, prompts, 8))


def test_with_too_few_pages_requests_wait_and_none_is_preempted(llama, tmp_path):
    (model, folder), prompts = llama, prompts_up_to(120)
    settings = settings_for("mlp", model, tmp_path)
    with engine(folder, settings, num_gpu_blocks_override=5) as llm:
        assert_same(served_replies(llm, prompts, STEPS)[0], attached_replies(model, settings, prompts, STEPS))
        assert metric(llm, "num_preemptions") == 0


def test_the_compiled_model_equals_attach(llama, tmp_path):
    (model, folder), prompts = llama, prompts_up_to(200)
    settings = settings_for("mlstm", model, tmp_path)
    with engine(folder, settings, enforce_eager=False) as llm:
        assert_same(served_replies(llm, prompts, STEPS)[0], attached_replies(model, settings, prompts, STEPS))


@pytest.mark.parametrize(("kind", "kv_heads"), [("mlstm", 2), ("random", 2), ("own", 1)])
def test_two_ranks_share_a_page_by_head(kind, kv_heads, tmp_path):
    model, folder = saved_model("llama", tmp_path / "model", num_key_value_heads=kv_heads)
    settings, prompts = settings_for(kind, model, tmp_path), prompts_up_to(24 if kind == "random" else 200)
    with engine(folder, settings, tensor_parallel_size=2) as llm:
        assert_same(served_replies(llm, prompts, STEPS)[0], attached_replies(model, settings, prompts, STEPS))


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_an_exports_weights_are_served(llama, tuning, tmp_path):
    (model, folder), prompts, name = llama, prompts_up_to(60, 4), "model.layers.1.self_attn.k_proj"
    settings = settings_for("mlp", model, tmp_path)
    plain, export = attached_replies(model, settings, prompts, 10), read_export(tmp_path / "mlp")
    torch.manual_seed(0)
    weights = {f"{name}.weight": torch.randn(64, 128) / 8}
    if tuning == "lora":
        weights = {
            f"{name}.lora_A.default.weight": torch.randn(2, 128) / 8,
            f"{name}.lora_B.default.weight": torch.randn(64, 2) / 8,
        }
    config = export.config.model_copy(update={"tuning": tuning, "lora_scale": 2})
    write_export(Export(config, export.scorer, weights), tmp_path / "tuned")
    settings["policy"] = str(tmp_path / "tuned")
    with engine(folder, settings) as llm:
        served = served_replies(llm, prompts, 10)[0]
    assert_same(served, attached_replies(model, settings, prompts, 10))
    assert [reply for reply, _ in served] != [reply for reply, _ in plain]


def test_a_users_own_scorers_are_served(llama, tmp_path):
    (model, folder), prompts = llama, prompts_up_to(100, 4)
    scorer = f"{Path(__file__).parents[2] / 'examples' / 'own_scorer.py'}:Linear"
    short = {
        "length": 64,
        "max_steps": 2,
        "calibration_documents": 1,
        "validation_limit": 1,
        "train_limit": 2,
    }
    run = kvpop.fit(
        folder, "builtin:docs", scorer=scorer, budget=32, window=8, output=tmp_path, devices=1, **short
    )
    settings = {"policy": f"{run.export(tmp_path / 'scorers')}+{scorer}"}
    with engine(folder, settings) as llm:
        assert_same(served_replies(llm, prompts, STEPS)[0], attached_replies(model, settings, prompts, STEPS))


def test_scorers_of_other_weights_are_refused_unless_allowed(llama, tmp_path):
    settings = settings_for("mlp", tiny_model(seed=1, **for_vllm("llama")), tmp_path)
    with pytest.raises(KvpopError, match="allow_other_weights"), engine(llama[1], settings):
        pass
    with engine(llama[1], settings | {"allow_other_weights": True}) as llm:
        assert len(served_replies(llm, [[5]], 3)[0][0][0]) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "evicted token cannot return",
        ),
        ({"pipeline_parallel_size": 2}, "only by KV head"),
        ({"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "scheduler-cls"),
        ({"kv_cache_dtype": "fp8"}, "kv-cache-dtype"),
        ({"model_impl": "transformers"}, "keep every token"),
        ({"enable_prompt_embeds": True}, "protected prompt"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(llama, arguments, cause):
    with (
        pytest.raises(KvpopError, match=cause),
        engine(llama[1], {"policy": "random", "budget": 64}, **arguments),
    ):
        pass


@pytest.mark.parametrize("family", ["llama", "smollm3", "gpt_oss"])
def test_settings_without_the_architecture_are_not_served_dense(family, tmp_path):
    from vllm import LLM

    with pytest.raises(ValueError, match="keep every token"):
        LLM(saved_model(family, tmp_path)[1], hf_overrides={"kvpop": {"policy": "streaming"}})


def test_a_loader_that_goes_round_the_check_of_the_weights_is_refused(llama, tmp_path):
    settings = settings_for("mlp", llama[0], tmp_path)
    with (
        pytest.raises(KvpopError, match="load-format"),
        engine(llama[1], settings, load_format="sharded_state"),
    ):
        pass


def test_pages_that_are_bound_again_free_the_old_and_keep_what_a_graph_points_at(llama):
    from vllm.v1.worker.utils import clear_layer_kv_caches

    def rebind(model):
        def addresses():
            held = model.pages.engine
            return [
                each.data_ptr()
                for each in (
                    *held._scoring._rings.first_rows.values(),
                    *(layer.segments for layer in held.layers),
                )
            ]

        before, old = addresses(), weakref.ref(model.pages.kv_cache[0])
        new = torch.full_like(old(), 255)
        clear_layer_kv_caches([model.pages])
        assert old() is None
        model.pages.bind_kv_cache(new.view(torch.int8)[:, None, None])
        assert addresses() == before and model.pages.engine.layers[0].pages.data_ptr() == new.data_ptr()

    settings, prompts = {"policy": "streaming", "budget": 32, "window": 8}, [list(range(5, 75))]
    with engine(llama[1], settings) as llm:
        llm.apply_model(rebind)
        assert_same(served_replies(llm, prompts, 5)[0], attached_replies(llama[0], settings, prompts, 5))


def test_an_untested_release_is_refused(llama, monkeypatch):
    from vllm import LLM

    monkeypatch.setattr("kvpop.serving.TESTED_VLLM", "0.1.0")
    with pytest.raises(ValueError, match=r"tested with vLLM 0\.1\.0"):
        LLM(llama[1], hf_overrides={"architectures": ["KvpopForCausalLM"], "kvpop": {"policy": "streaming"}})


def test_the_shipped_scorers_on_real_text():
    torch.set_num_threads(2)
    model, settings = load_model(DEFAULT_MODEL), {"policy": "pretrained", "budget": 256}
    documents = load_corpus(["builtin:docs"], load_tokenizer(DEFAULT_MODEL), length=3000, min_length=1)
    text = torch.cat([document.tokens for document in documents]).tolist()
    prompts = [text[500 * index :][: round(3000 ** (index / 31))] for index in range(32)]
    assert (len(prompts[0]), len(prompts[-1])) == (1, 3000)
    expected = attached_replies(model, settings, prompts, 24)
    roomy = {"kv_cache_memory_bytes": 2**31, "max_model_len": 4096, "max_num_batched_tokens": 1024}
    with engine(DEFAULT_MODEL, settings, **roomy) as llm:
        assert_same(served_replies(llm, prompts, 24)[0], expected)
        again, cached = served_replies(llm, prompts, 24)
        assert_same(again, expected)
        assert_same(served_replies(llm, prompts, 24, preempt_at=(10,))[0], expected)
        preempted = metric(llm, "num_preemptions")
    with engine(DEFAULT_MODEL, None, **roomy) as llm:
        dense = served_replies(llm, prompts, 24)[0]
    same = [ours[0] == theirs[0] for ours, theirs in zip(expected, dense, strict=True)]
    print(
        f"{cached} tokens from the prefix cache, {preempted} preemptions, {sum(same)} of 32 replies equal dense"
    )
    assert cached > 5000 and preempted >= 32
    # The shortest fit the smallest head, and nothing of them is evicted.
    assert all(same[:12]) and not all(same)
