"""lm-eval's own LongBench tasks and metrics, over a stand-in for their data set."""

import json
import sys
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from support import BUDGET, WINDOW, attach

from kvpop.hf.tiny import tiny_model, tiny_tokenizer

pytest.importorskip("lm_eval")

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

from kvpop.eval.harness import main

CONTEXT = " ".join(f"Passage {n}: boat {n} is moored at pier {n * 7}." for n in range(8))
NEW_TOKENS = 32


@pytest.fixture
def model():
    return tiny_model("qwen3")


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    """Runs the command on tasks whose one record has `answers`. Returns the score and the samples."""
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    # To index all of lm-eval's tasks takes ten seconds a run.
    monkeypatch.setattr(TaskManager, "__init__", partialmethod(TaskManager.__init__, include_defaults=False))
    folder = Path(lm_eval.__file__).parent / "tasks" / "longbench"

    def run(task, answers, settings="", flags=""):
        def stand_in(path, **_):
            assert path == "Xnhyacinth/LongBench"
            record = {"context": CONTEXT, "question": "Where?", "answers": answers, "all_classes": answers}
            return datasets.DatasetDict(test=datasets.Dataset.from_list([record]))

        monkeypatch.setattr(datasets, "load_dataset", stand_in)
        settings += f"pretrained=model,policy=snapkv,budget={BUDGET},window={WINDOW},protect_prompt=false"
        flags += f" --model kvpop --model_args {settings} --tasks {task} --device cpu --output_path out"
        argv = ["harness", "run", *flags.split(), "--log_samples", "--include_path", str(folder)]
        monkeypatch.setattr(sys, "argv", argv)
        main()
        results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]
        samples = [json.loads(path.read_text()) for path in tmp_path.rglob("samples_*.jsonl")]
        return results[task]["score,none"], samples

    return run


def prompt_of(sample):
    return sample["arguments"]["gen_args_0"]["arg_0"]


def reply(model, tokens, new_tokens=NEW_TOKENS, **cache):
    row = model.generate(torch.tensor([tokens]), max_new_tokens=new_tokens, **cache)
    return tiny_tokenizer().decode(row[0, len(tokens) :], skip_special_tokens=True)


def evicting_reply(model, tokens, new_tokens=NEW_TOKENS):
    with attach(model, "snapkv", protect_prompt=False) as cache:
        return reply(model, tokens, new_tokens, **cache.as_argument())


def test_replies_come_from_the_fixed_cache_and_reach_the_metric(model, run):
    prompt = f"Please complete the code given below. \n{CONTEXT}Next line of code:"
    expected = evicting_reply(model, tiny_tokenizer().encode(prompt), 64)
    # The metric compares one line of the reply.
    score, (sample,) = run("longbench_lcc", expected.split("\n"))
    assert prompt_of(sample) == prompt and sample["filtered_resps"] == [expected]
    assert expected != reply(model, tiny_tokenizer().encode(prompt), 64)
    assert score == 1


def test_a_long_chat_prompt_loses_its_start(model, run):
    score, (sample,) = run("longbench_hotpotqa", ["pier 21"], "max_length=200,", "--apply_chat_template")
    tokens = tiny_tokenizer().encode(prompt_of(sample))
    assert CONTEXT in prompt_of(sample) and prompt_of(sample).endswith("<|im_start|>assistant\n")
    assert sample["filtered_resps"] == [evicting_reply(model, tokens[NEW_TOKENS - 200 :])]
    assert score == 0


def test_every_task_runs_with_its_metric(run):
    # The two retrieval metrics look for a paragraph's number in the answer.
    score, samples = run("longbench", ["Paragraph 3 段落3"], flags="--gen_kwargs max_gen_toks=4")
    assert len(samples) == 21 and 0 <= score < 1
    assert all(CONTEXT in prompt_of(sample) and 0 <= sample["score"] <= 1 for sample in samples)
