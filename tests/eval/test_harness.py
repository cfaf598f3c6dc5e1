import json
import sys

import pytest
import torch
from support import BUDGET, WINDOW, attach, untrained_export

from kvpop import KvpopError
from kvpop.hf.tiny import tiny_model, tiny_tokenizer
from kvpop.policy import Allocation

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from kvpop.eval.harness import KvpopLM, main

TEXT = " ".join(f"Line {n} says that {n} times {n} is {n * n}." for n in range(12))
# Contexts that fit the budget when protected: shared, of unequal length, and empty. One token is a byte.
PAIRS = [
    ("Question one:", TEXT[:70]),
    ("Question one:", TEXT[5:50]),
    ("Question one:", "a"),
    ("Question one:", "b"),
    ("A longer question, two:", TEXT[:258]),
    ("Three:", "ab"),
    ("", TEXT[:40]),
]
TEXTS = [TEXT[:230], TEXT[9:60]]
PROMPTS = ["Once upon a time", "Hi", "The answer is surely"]
NEW_TOKENS = 30


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3")


@pytest.fixture(params=["random", "snapkv", "mlstm"])
def policy(request, model, tmp_path):
    return untrained_export(model, "mlstm", tmp_path / "out") if request.param == "mlstm" else request.param


def adapter(model, policy, budget=BUDGET, **options):
    return KvpopLM(model, policy, budget, window=WINDOW, tokenizer=tiny_tokenizer(), **options)


def ask(lm, kind, arguments):
    return getattr(lm, kind)([Instance(kind, {}, args, index) for index, args in enumerate(arguments)])


def likelihoods(lm, pairs=PAIRS):
    return [total for total, _ in ask(lm, "loglikelihood", pairs)]


def rolling(lm):
    return ask(lm, "loglikelihood_rolling", [(text,) for text in TEXTS])


def generations(lm):
    return ask(lm, "generate_until", [(text, {"until": [], "max_gen_toks": NEW_TOKENS}) for text in PROMPTS])


def encode(text):
    return tiny_tokenizer().encode(text) or [tiny_tokenizer().bos_token_id]


@torch.no_grad()
def direct_likelihood(model, policy, context, continuation, protected):
    """One unpadded call, with the protected tokens given as a count."""
    row = torch.tensor([context + continuation])
    with attach(model, policy, protect_prompt=protected) as cache:
        log_probs = model(row[:, :-1], **cache.as_argument()).logits.log_softmax(-1)
    return log_probs.gather(-1, row[:, 1:, None])[0, len(context) - 1 :].sum().item()


@pytest.mark.parametrize("max_length", [400, 100])
def test_a_budget_above_the_length_equals_the_harness(model, max_length):
    options = {"batch_size": 3, "max_length": max_length}
    ours, theirs = (
        adapter(model, "random", 512, **options),
        HFLM(model, tokenizer=tiny_tokenizer(), **options),
    )
    pairs = [(TEXT[:150], " and so on"), *(pair for pair in PAIRS if len(pair[1]) <= max_length)]
    assert likelihoods(ours, pairs) == pytest.approx(likelihoods(theirs, pairs), abs=2e-3)
    assert rolling(ours) == pytest.approx(rolling(theirs), abs=2e-3)
    assert generations(ours) == generations(theirs)


def test_only_the_greedy_continuation_is_flagged(model):
    lm, context = adapter(model, "streaming"), encode(TEXT[:50])
    with attach(model, "streaming") as cache:
        row = model.generate(torch.tensor([context]), max_new_tokens=5, **cache.as_argument())
    greedy = row[0, len(context) :].tolist()
    options = [greedy, greedy[:1], [*greedy[:-1], greedy[-1] ^ 1], [greedy[0] ^ 1, *greedy[1:]]]
    with lm._attached(lm._plan):
        answers = lm._loglikelihood_tokens([(None, context, option) for option in options])
    assert [flag for _, flag in answers] == [True, True, False, False]


@pytest.mark.parametrize("protect", [True, False])
def test_likelihoods_equal_direct_runs_at_any_batch_size(model, policy, protect):
    pairs = [(encode(context), encode(continuation)) for context, continuation in PAIRS]
    expected = [direct_likelihood(model, policy, *pair, protect * len(pair[0])) for pair in pairs]
    for batch_size in (1, 4):
        actual = likelihoods(adapter(model, policy, protect_prompt=protect, batch_size=batch_size))
        assert actual == pytest.approx(expected, abs=2e-3)
    assert abs(actual[0] - likelihoods(HFLM(model, tokenizer=tiny_tokenizer()))[0]) > 0.05


def test_heads_that_make_room_for_a_prompt_do_so_for_each_row_alone(model, tmp_path):
    allocation_source = untrained_export(
        model, "mlp", tmp_path / "allocation_source", allocation=Allocation.of([[0, 5], [2, 1]])
    )
    alone, batched = (
        likelihoods(adapter(model, f"random@{allocation_source}", batch_size=size)) for size in (1, 4)
    )
    assert batched == pytest.approx(alone, abs=2e-3)


def test_rolling_windows_protect_their_opening(model, policy):
    opening = (BUDGET - WINDOW) // 2
    long, short = (encode("") + encode(text) for text in TEXTS)
    windows = [(long[:1], long[1:151]), (long[80:151], long[151:]), (short[:1], short[1:])]
    first, last, only = (direct_likelihood(model, policy, *window, opening) for window in windows)
    for batch_size in (1, 3):
        lm = adapter(model, policy, protect_prompt=True, max_length=150, batch_size=batch_size)
        assert rolling(lm) == pytest.approx([first + last, only], abs=2e-3)


def test_generations_equal_direct_runs_at_any_batch_size(model, policy):
    expected = []
    for prompt in map(encode, PROMPTS):
        with attach(model, policy, protect_prompt=True) as cache:
            row = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, **cache.as_argument())
        expected.append(tiny_tokenizer().decode(row[0, len(prompt) :], skip_special_tokens=True))
    for batch_size in (1, 2):
        assert generations(adapter(model, policy, protect_prompt=True, batch_size=batch_size)) == expected
    assert expected != generations(HFLM(model, tokenizer=tiny_tokenizer()))


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (None, {}, "Name a policy"),
        ("snapvk", {}, "Unknown policy"),
        ("random", {"batch_size": "auto"}, "batch_size must be a number"),
        ("random", {"budget": 20}, "protected prompt of 23 tokens"),
        ("streaming", {"max_length": 100}, r"at most max_length \(100\)"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_as_it_was(model, policy, options, message):
    with pytest.raises(KvpopError, match=message):
        likelihoods(adapter(model, policy, **options))
    model(torch.tensor([[5, 6]]))


def test_the_command_runs_a_local_task(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    choices = ["yes, surely", "no"]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": TEXT[:77], "choices": choices, "right": 1}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    settings = f"pretrained=model,policy=random,budget={BUDGET},window={WINDOW},protect_prompt=false"
    flags = f"--model kvpop --model_args {settings} --tasks local.yaml --device cpu --output_path out"
    monkeypatch.setattr(sys, "argv", ["harness", "run", *flags.split(), "--log_samples"])
    main()

    results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())
    sample = json.loads(next(tmp_path.rglob("samples_*.jsonl")).read_text())
    expected = [direct_likelihood(model, "random", encode(TEXT[:77]), encode(f" {c}"), 0) for c in choices]
    assert [float(total) for total, _ in sample["filtered_resps"]] == pytest.approx(expected, abs=2e-3)
    assert results["results"]["local"]["acc,none"] == (expected[1] > expected[0])
    assert results["config"]["kvpop"]["budget"] == BUDGET


def test_memory_and_bits_reach_the_cache(model):
    sized = adapter(model, "streaming", None, memory="20kB", bits=4)
    settings = sized.get_model_info()["kvpop"]
    assert (settings["budget"], settings["bits"]) == (131, 4)
    scores = [
        ask(lm, "loglikelihood", PAIRS[:1])
        for lm in (sized, *(adapter(model, "streaming", 131, bits=bits) for bits in (4, 16)))
    ]
    assert scores[0] == scores[1] != scores[2]
