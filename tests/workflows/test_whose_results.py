"""A result is that of the policy and the model that it is named after, and means something."""

import json
import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import tokens, untrained_export

import kvpop
from kvpop import KvpopError
from kvpop.cache_config import CacheConfig
from kvpop.eval.worker import Worker
from kvpop.hf.configs import shape_of
from kvpop.hf.tiny import tiny_config, tiny_model, tiny_tokenizer
from kvpop.scorers import ScorerConfig, build_scorer
from kvpop.workflows.calibrate import calibrate
from kvpop.workflows.inspect import inspect

TEXTS = [{"text": " ".join(str(row * step**2) for step in range(60))} for row in range(1, 5)]
SMALL = {"data": TEXTS, "budget": 24, "window": 8, "length": 64, "limit": 2, "protect_prompt": False}
PLAN = {"data": TEXTS, "length": 96, "window": 8, "bits": 16, "max_kl": 50}
RELEASED = Path(__file__).parents[1] / "fixtures" / "stored-v1"
SUMS = {"task": "gsm8k", "data": str(RELEASED / "sums.jsonl"), "budget": 160, "max_new_tokens": 2}
SUMS |= {"temperature": 0.0, "protect_prompt": True}
FACTORY = """
import kvpop
def aged(sign):
    class Aged(kvpop.Policy):
        def score(self, tokens):
            return sign * tokens.positions
    return Aged
Newest, Oldest = aged(1), aged(-1)
"""


class Drawing(kvpop.Policy):
    def score(self, tokens):
        return torch.rand(tokens.positions.shape) + random.random() + np.random.rand()


@pytest.fixture(autouse=True)
def no_plot(monkeypatch):
    monkeypatch.setattr("kvpop.eval.report.result.write_report", lambda *_: None)


def scores(policy, model="tiny:llama", **settings):
    found = {}
    for row in kvpop.evaluate(model, policy, **SMALL | settings).rows:
        found.setdefault(row.policy, []).append(row.score)
    return found


def saved(model):
    model.save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    return "model"


@pytest.mark.parametrize("name", ["h2o", "random", "oracle", "dense", "even"])
def test_an_export_named_like_something_else(name):
    untrained_export(tiny_model(), "mlp", Path("mine"))
    expected = scores({"it": "mine"})
    shutil.copytree("mine", name)
    assert scores({"it": Path(name)}) == scores({"it": f"./{name}"}) == expected
    with pytest.raises(KvpopError, match=rf"Write \./{name} for the export"):
        scores(f"streaming@{name}" if name == "even" else name)


def test_classes_of_one_factory_share_no_rows_and_no_cache():
    Path("rules.py").write_text(FACTORY)
    found = scores({"new": "rules.py:Newest", "old": "rules.py:Oldest", "streaming": "streaming"})
    assert found["old"] != found["new"] == found["streaming"]
    model, classes = tiny_model(), runpy.run_path("rules.py")
    with kvpop.attach(model, classes["Newest"](), 40) as cache:
        cache.prefill(tokens(9))
        cache.save("cache")
    with kvpop.attach(model, classes["Oldest"](), 40) as cache, pytest.raises(KvpopError, match="variables"):
        cache.load("cache")


@pytest.mark.parametrize(
    ("opening", "sign"),
    [
        ("", "self.sign"),
        ("SIGN = torch.load('sign.pt')", "SIGN"),
        ("def sign(): return torch.load('sign.pt')", "sign()"),
    ],
)
def test_stored_rows_last_until_a_policys_weights_change(opening, sign, monkeypatch):
    constructor = "pass" if opening else "self.sign = torch.load('sign.pt')"
    Path("rule.py").write_text(
        f"import kvpop, torch\n{opening}\nclass Rule(kvpop.Policy):\n"
        f"    def __init__(self): {constructor}\n    def score(self, tokens): return {sign} * tokens.positions"
    )
    found = []
    for value in (1.0, -1.0):
        torch.save(torch.tensor(value), "sign.pt")
        found.append(scores("rule.py:Rule", output="out"))
    monkeypatch.delattr(Worker, "_teacher_forced")
    assert found[0] != found[1] == scores("rule.py:Rule", output="out")


def test_scorers_run_on_the_class_that_they_were_trained_with():
    def define(activation):
        class Redefined(kvpop.LayerScorer):
            def __init__(self, shape):
                super().__init__()
                self.linear = torch.nn.Linear(shape.head_dim, 1)

            def forward(self, keys, values, hidden):
                return activation(self.linear(keys)[..., 0])

        return Redefined

    shape, first = shape_of(tiny_config("llama")), define(torch.tanh)
    config = build_scorer(ScorerConfig("own", own="Redefined"), shape).config
    define(torch.relu)
    define(None)
    assert type(build_scorer(config, shape).layers[0]) is first
    with pytest.raises(KvpopError, match="another version of the class Redefined"):
        build_scorer(ScorerConfig("own", own="Redefined", own_scores=(1.0,) * 32), shape)


@pytest.mark.parametrize("name", ["Random", "Dense", "Oracle"])
def test_a_class_named_like_a_row_of_kvpops(name):
    report = kvpop.evaluate("tiny:llama", type(name, (Drawing,), {})(), **SMALL)
    assert {row.policy for row in report.rows} == {name, "random"}
    assert len({row.identity for row in report.rows}) == 2


def test_any_label_names_its_row():
    policies = {
        "a=b": Drawing(),
        "c:d/e": "streaming",
        0: Drawing(),
        "streaming": Drawing(),
        "Random": "tova",
    }
    found = scores(policies, against=0)
    assert (
        set(found) == {"random", *map(str, policies)} and found["streaming"] == found["0"] != found["c:d/e"]
    )


def test_rows_of_the_first_release_are_not_another_models():
    model = tiny_model()
    model.config.name_or_path = "tiny:llama"
    model.lm_head.weight.data.neg_()
    shutil.copytree(RELEASED / "results", "out")
    stored, fresh = (kvpop.evaluate(model, "streaming", output=output, **SUMS) for output in ("out", None))
    assert stored.rows == fresh.rows


def test_stored_replies_are_graded_again(monkeypatch):
    expected = kvpop.evaluate("tiny:llama", "streaming", output="out", **SUMS).rows
    path = Path("out/rows.jsonl")
    path.write_text(path.read_text().replace('"score": 0.0', '"score": 1.0'))
    monkeypatch.delattr(Worker, "_generated")
    assert kvpop.evaluate("tiny:llama", "streaming", output="out", **SUMS).rows == expected
    assert [json.loads(line)["score"] for line in path.read_text().splitlines()] == [1, 1, 1, 0, 0, 0]


WORKFLOWS = {
    "kl": lambda model: scores(Drawing(), model),
    "replies": lambda model: kvpop.evaluate(
        model, Drawing(), task="passcode", length=256, limit=1, budget=128
    ),
    "plan": lambda model: kvpop.plan(model, policy=Drawing(), **PLAN),
    "inspect": lambda model: inspect(
        policy=["tova"], output="page", prompt="Hi", length=48, model=model, cache=CacheConfig(budget=40)
    ),
    "calibrate": lambda model: calibrate(
        model=model, data=["builtin:docs"], output="out", length=64, limit=1
    ),
}


@pytest.mark.parametrize("name", WORKFLOWS)
def test_the_callers_random_numbers_go_on(name):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = states()
    WORKFLOWS[name]("tiny:llama")
    assert states() == before


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_model_that_overflows_is_refused(name):
    model = tiny_model()
    model.model.layers[0].mlp.down_proj.weight.data.fill_(torch.inf)
    with pytest.raises(KvpopError, match="overflows in"):
        WORKFLOWS[name](saved(model))


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_text_past_the_trained_length_is_refused(name):
    with pytest.raises(KvpopError, match="sound only for 44 tokens"):
        WORKFLOWS[name](saved(tiny_model(max_position_embeddings=44)))


@pytest.mark.parametrize(
    "setting",
    [
        {"allow_code": "false"},
        {"charge_state": "no"},
        {"compile": "false"},
        {"samples": 1.5},
        {"budget": [True]},
        {"temperature": "hot"},
        {"dtype": "half"},
        {"seed": 2**64},
        {"seed": []},
    ],
    ids=str,
)
def test_a_keyword_of_the_wrong_type(setting):
    with pytest.raises(KvpopError, match=f"{min(setting)} must be"):
        scores("streaming", **setting)


def test_plan_checks_its_keywords_too():
    with pytest.raises(KvpopError, match="max_kl must be a valid number"):
        kvpop.plan("tiny:llama", policy="streaming", **PLAN | {"max_kl": "0.1"})


def test_a_compiled_model_with_numbers_from_numpy():
    model = torch.compile(tiny_model(), backend="eager")
    found = scores("streaming", model, budget=np.array([24]), length=np.int64(64), output=Path("out"))
    assert found == scores("streaming")


@pytest.mark.parametrize("data", ["out/table.md", "kl=out/table.md", "out", "."])
def test_a_report_does_not_replace_its_data(data):
    Path("out").mkdir()
    Path("out/table.md").write_text(TEXTS[0]["text"])
    with pytest.raises(KvpopError, match="The output"):
        scores("streaming", data=data, output="out")
    report = kvpop.evaluate("tiny:llama", "streaming", **SMALL | {"data": data})
    with pytest.raises(KvpopError, match="The output"):
        report.save("out")


@pytest.mark.parametrize("policy", ["random", "recency", "rules.py:Oldest", Path("tova")], ids=str)
def test_the_planned_line_runs_on_a_prompt_of_the_planned_length(policy):
    model = tiny_model()
    Path("rules.py").write_text(FACTORY)
    untrained_export(model, "mlp", Path("tova"))
    plan = kvpop.plan(model, policy=policy, **PLAN)
    names = {"kvpop": kvpop, "model": model, "ids": tokens(96)}
    exec(f"{plan.line} cache.prefill(ids); nbytes = cache.nbytes", names)
    assert names["nbytes"] == plan.nbytes
