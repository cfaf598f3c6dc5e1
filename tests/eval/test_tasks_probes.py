import hashlib
import json
import re
from itertools import pairwise

import pytest

from kvpop.errors import KvpopError
from kvpop.eval.tasks import load_task
from kvpop.eval.tasks.probes import PROBES, judges, words
from kvpop.eval.tasks.probes.facts import FACTS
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


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("passcode", "aadca20eceff4491"),
        ("planted-fact", "4cc3fca474d974cf"),
        ("multi-key", "5f4e245e96a3dd77"),
    ],
)
def test_the_released_cases_never_change(tokenizer, prose, name, digest):
    tasks = [load_task(name, tokenizer, data=prose, length=length) for length in (400, 2000)]
    fields = ("id", "tokens", "prompt_length", "answer", "fact")
    cases = [{field: getattr(case, field) for field in fields} for task in tasks for case in task.cases]
    assert hashlib.sha256(json.dumps(cases).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("name", FACTS)
def test_a_fact_of_each_kind_is_stated_once_at_any_depth(tokenizer, prose, name):
    task = load_task(name, tokenizer, data=prose, length=1000)
    starts, lead_ins = [case.fact[0] for case in task.cases], set()
    assert 72 < min(starts) < 150 and max(starts) > 550
    assert len({case.answer for case in task.cases}) > 40
    for case, other in pairwise(task.cases):
        text, (start, end) = tokenizer.decode(case.tokens), case.fact
        lead_ins.add(lead_in := text.rpartition("<|im_start|>assistant\n")[2])
        before, value, after = tokenizer.decode(case.tokens[start:end]).partition(case.answer)
        assert len(case.tokens) == 1000 and end <= 700
        assert text.count(case.answer) == 1 and before.strip() == lead_in
        assert task.grade(case, value + after, True)
        assert not task.grade(case, value[:-1] + after, True)
        assert task.grade(case, other.answer + after, True) == (other.answer == value)
    assert len(lead_ins) == 5


def test_a_key_has_three_values(tokenizer, prose):
    task = load_task("multi-value", tokenizer, data=prose, limit=20)
    for case in task.cases:
        text = tokenizer.decode(case.tokens)
        key = re.search(r"What are the three codes that open (.*)\?", text)[1]
        numbers = re.findall(rf'{key} is "(\d+)"', text)
        assert case.fact is None and len(set(numbers)) == 3
        assert task.grade(case, '", "'.join(reversed(numbers)), True)
        assert not task.grade(case, '", "'.join(numbers[:2]), True)


def test_following_the_copies_finds_the_variables(tokenizer, prose):
    task, firsts = load_task("variable-tracking", tokenizer, data=prose, limit=20), set()
    for case in task.cases:
        text, held = tokenizer.decode(case.tokens), {}
        for source, target in re.findall(r"(\w+) is (?:stored in|copied to) variable (\w+)", text):
            held[target] = source if source.isdigit() else held[source]
        asked = re.search(r"hold the value (\d+)", text)[1]
        wanted = [name for name, value in held.items() if value == asked]
        rivals = [name for name in held if name not in wanted]
        firsts.add(next(iter(held)) in wanted)
        assert case.fact is None and len(wanted) == len(rivals) == 3
        assert task.grade(case, ", ".join(wanted), True)
        assert not task.grade(case, ", ".join([*wanted[:2], rivals[2], wanted[2]]), True)
    assert firsts == {True, False}


def test_one_passage_answers_the_question(tokenizer, prose):
    task = load_task("qa", tokenizer, data=prose)
    for case in task.cases:
        text, passage = tokenizer.decode(case.tokens), tokenizer.decode(case.tokens[slice(*case.fact)])
        (wanted,), rivals = case.answer["wanted"], case.answer["rivals"]
        question, _, lead_in = text.rpartition("\n\n")[2].partition("<|im_start|>assistant\n")
        assert passage.split()[0] in question and lead_in not in passage
        assert wanted in passage and text.count(wanted) == 1
        assert len(rivals) == 3 and all(rival in text and rival not in passage for rival in rivals)
        assert task.grade(case, f" {wanted}.", True) and not task.grade(case, f" {rivals[0]}.", True)


@pytest.mark.parametrize("name", PROBES)
def test_a_case_does_not_depend_on_the_limit(tokenizer, prose, name):
    few, many = (load_task(name, tokenizer, data=prose, limit=limit).cases for limit in (2, 4))
    assert few == many[:2] and len(many) == 4


def test_the_default_filler_serves_any_number_of_cases(tokenizer):
    few, many = (load_task("passcode", tokenizer, length=256, limit=limit).cases for limit in (3, 60))
    assert few == many[:3] and len(many) == 60


@pytest.mark.parametrize("name", ["passcode", *FACTS])
def test_an_answer_that_the_filler_holds_is_not_used(tokenizer, tmp_path, prose, name):
    taken = load_task(name, tokenizer, data=prose, limit=1).cases[0].answer
    (tmp_path / "numbers.txt").write_text(f"In {taken} ")
    case = load_task(name, tokenizer, data=[str(tmp_path / "numbers.txt")], limit=1).cases[0]
    assert tokenizer.decode(case.tokens).count(case.answer) == 1


def test_filler_that_holds_every_value_is_refused(tokenizer, tmp_path):
    (tmp_path / "atlas.txt").write_text(" ".join(words.PLACES).upper())
    with pytest.raises(KvpopError, match=r"The filler holds the values .* Give other data"):
        load_task("fact-place", tokenizer, data=[str(tmp_path / "atlas.txt")], length=5000, limit=1)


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


@pytest.mark.parametrize("name", PROBES)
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


CHAIN = {"wanted": ["BCD", "12345"], "rivals": ["XZW"]}


@pytest.mark.parametrize(
    ("judge", "answer", "right", "wrong"),
    [
        (
            judges.mentions,
            "Ines Novak",
            [" Dr. Ines Novak.", "ines\nnovak"],
            ["Ines", "Novak", "Ines Novaks"],
        ),
        (judges.quotes, "shy goat sings", ['Shy Goat Sings." It'], ['shy goat"', 'shy goat sings on"']),
        (judges.first_identifier_is, "syncNode", ["syncNode()`"], ["syncnode`", "syncNode_v2`", "`"]),
        (
            judges.first_date_is,
            "March 4, 1987",
            [" 4 March 1987.", " the 4th of March, 1987"],
            [" March 14, 1987", " March 1987", " March 4, 1978"],
        ),
        (judges.first_date_is, "1 August 1901", [" August 1st, 1901"], [" 1 August"]),
        (
            judges.all_before_any_rival,
            CHAIN,
            ["12,345 and BCD", "BCD, 12345, but not XZW"],
            ["BCD", "BCD, 123456", "BCD, XZW, 12345"],
        ),
    ],
)
def test_only_the_whole_value_is_right(judge, answer, right, wrong):
    assert [reply for reply in (*right, *wrong) if judge(answer, reply)] == right
