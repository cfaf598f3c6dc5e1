"""The task `lookup`, and the share of a document's help that a cache keeps."""

import json

import pytest
import torch
from support import tokens

import kvpop
from kvpop import KvpopError
from kvpop.eval.answers import Bounds
from kvpop.eval.statistics import share_kept
from kvpop.eval.tasks.lookups import load_lookups
from kvpop.eval.tasks.task import TokenizedQuestion
from kvpop.hf.tiny import tiny_model, tiny_tokenizer

RECORD = {"text": "a is 17. " * 20, "questions": [{"prompt": "a is", "answer": " 17"}]}


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "jamba"])
@torch.no_grad()
def test_the_bounds_are_the_losses_of_plain_passes(family):
    model, document = tiny_model(family), tokens(100)[0].tolist()
    questions = [TokenizedQuestion([5, 6, 7, 8], 2), TokenizedQuestion([9, 10], 1)]

    def plain(text):
        losses = []
        for asked, start in questions:
            scores = model(torch.tensor([text + asked]), use_cache=False).logits[0].log_softmax(-1)
            losses += [-scores[len(text) + at - 1, asked[at]] for at in range(start, len(asked))]
        return float(sum(losses) / len(losses))

    assert Bounds.of(model, document, questions) == pytest.approx(
        (plain(document), plain(document[-64:])), abs=1e-4
    )


def test_the_share_is_of_the_mean_losses_so_a_document_that_hardly_helps_hardly_counts():
    kept = share_kept({"a": 3.0, "b": -0.01, "c": 1.0}, {"a": 4.0, "b": 0.001, "c": 1.0})
    assert kept.value == pytest.approx(3.99 / 5.001)
    assert kept.low < kept.value < kept.high <= 1


def test_generated_documents_fit_their_length_and_state_each_answer_once():
    tokenizer = tiny_tokenizer()
    cases = load_lookups(tokenizer, (), 3000, None)
    assert len({case.id.partition("/")[0] for case in cases}) == 4
    assert cases == load_lookups(tokenizer, (), 3000, None)
    for case in cases:
        text = tokenizer.decode(case.tokens)
        assert 2200 < len(case.tokens) < 3000
        for asked, start in case.questions:
            assert tokenizer.decode(asked) in text and text.count(tokenizer.decode(asked[:start])) == 1


def test_a_cache_that_evicts_nothing_keeps_all_and_rows_are_reused(tmp_path, monkeypatch):
    asked = {
        "task": "lookup",
        "length": 256,
        "limit": 2,
        "budget": [40, 400],
        "window": 8,
        "output": tmp_path,
    }
    report = kvpop.evaluate("tiny:llama", "streaming", **asked)
    for row in report.rows:
        assert (row.score == pytest.approx(row.dense_loss, abs=1e-4)) == (row.budget == 400) != row.evicted
    assert "share of the documents' help" in report.table and "Kept [95%]" in report.page
    monkeypatch.setattr(Bounds, "of", None)
    assert kvpop.evaluate("tiny:llama", "streaming", **asked).rows == report.rows


def test_a_file_as_windows_saves_it_gives_the_same_cases(tmp_path):
    capitals = {"Text": RECORD["text"], "Questions": [{"Prompt": "a is", "Answer": " 17"}]}
    (tmp_path / "a.jsonl").write_bytes(b"\xef\xbb\xbf" + json.dumps(capitals).encode() + b"\r\n\r\n")
    (case,) = load_lookups(tiny_tokenizer(), [str(tmp_path / "a.jsonl")], 1024, None)
    ((asked, start),) = case.questions
    assert tiny_tokenizer().decode(case.tokens) == RECORD["text"]
    assert tiny_tokenizer().decode(asked[start:]) == " 17"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"questions": []}, "needs a text and questions"),
        ({"questions": [{"prompt": "a is", "answer": 17}]}, "both as text"),
        ({"questions": ["a is"]}, "both as text"),
    ],
)
def test_a_bad_record_is_refused_with_its_place(changes, cause):
    with pytest.raises(KvpopError, match=f"row 2.*{cause}"):
        kvpop.evaluate("tiny:llama", "streaming", task="lookup", budget=40, data=[RECORD, RECORD | changes])
