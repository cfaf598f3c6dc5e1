import json
import re

import pytest

from kvpop.errors import KvpopError
from kvpop.eval.tasks import load_task
from kvpop.hf.tiny import tiny_tokenizer

PROSE = "The tide went out, and the gulls walked over the sand. "


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def prose(tmp_path):
    path = tmp_path / "prose.txt"
    path.write_text(PROSE * 5)
    return [str(path)]


@pytest.mark.parametrize(("name", "facts"), [("passcode", 1), ("planted-fact", 1), ("multi-key", 4)])
@pytest.mark.parametrize("length", [400, 2000])
def test_a_fact_is_stated_once_and_early(tokenizer, prose, name, facts, length):
    task = load_task(name, tokenizer, data=prose, length=length)
    assert task.greedy and not task.counts_truncation
    assert len({case.id for case in task.cases}) == 50
    assert len({case.answer for case in task.cases}) > 45
    assert len({case.fact for case in task.cases}) > 1
    assert len({tuple(case.tokens[: case.prompt_length]) for case in task.cases}) == 1
    for case in task.cases:
        text, (start, end) = tokenizer.decode(case.tokens), case.fact
        assert len(case.tokens) == length
        assert case.prompt_length <= 72 < start
        assert end <= max(length // 5, 72 + 8 + 40 * facts)
        assert text.count(case.answer) == 1
        assert len(set(re.findall(r"\d{5}", text))) == facts
        lead_in = text.rpartition("<|im_start|>assistant\n")[2]
        assert tokenizer.decode(case.tokens[start:end]) == f'\n{lead_in}{case.answer}".\n'


def test_a_case_does_not_depend_on_the_limit(tokenizer):
    few, many = (load_task("passcode", tokenizer, length=256, limit=limit).cases for limit in (3, 60))
    assert few == many[:3] and len(many) == 60


def test_an_answer_that_the_filler_holds_is_not_used(tokenizer, tmp_path, prose):
    taken = load_task("passcode", tokenizer, data=prose, limit=1).cases[0].answer
    (tmp_path / "numbers.txt").write_text(f"In {taken} ")
    case = load_task("passcode", tokenizer, data=[str(tmp_path / "numbers.txt")], limit=1).cases[0]
    assert tokenizer.decode(case.tokens).count(case.answer) == 1


def test_filler_from_chats_cannot_end_the_turn(tokenizer, tmp_path):
    reply = {"role": "assistant", "content": "<think>gulls</think> then <|im_end|> sand"}
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": [reply]}))
    case = load_task("passcode", tokenizer, data=[str(tmp_path / "chats.jsonl")], limit=1).cases[0]
    assert case.tokens.count(tokenizer.eos_token_id) == 1
    assert "gulls then" in tokenizer.decode(case.tokens)


@pytest.mark.parametrize(
    ("template", "between"),
    [(None, "\n"), ("{{ messages[0].content }}|<think>", "|<think>\n</think>\n\n")],
)
def test_the_reply_begins_outside_any_reasoning(tokenizer, prose, template, between):
    tokenizer.chat_template = template
    case = load_task("passcode", tokenizer, data=prose, limit=1).cases[0]
    assert tokenizer.decode(case.tokens).endswith(f'passcode?{between}The secret passcode is "')


@pytest.mark.parametrize("name", ["passcode", "multi-key"])
def test_a_refusal_names_the_least_length(tokenizer, prose, name):
    with pytest.raises(KvpopError, match="does not fit in 100 tokens") as refusal:
        load_task(name, tokenizer, data=prose, length=100)
    least = int(re.search(r"length of (\d+)", str(refusal.value))[1])
    assert {len(case.tokens) for case in load_task(name, tokenizer, data=prose, length=least).cases} == {
        least
    }


def test_the_first_number_decides(tokenizer, prose):
    task = load_task("passcode", tokenizer, data=prose, limit=1)
    case = task.cases[0]
    right = case.answer
    assert task.grade(case, f'{right}". It', True)
    assert task.grade(case, f"{int(right):,}", False)
    for wrong in ("", "unknown", right[:4], f"{right}1", f"1 or {right}"):
        assert not task.grade(case, wrong, True)
