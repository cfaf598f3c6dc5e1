import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from kvpop.errors import KvpopError
from kvpop.eval.tasks import load_task
from kvpop.hf.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
SUM = {"problem": "What is 70 + 2?", "answer": "72"}
CHOICE = {
    "Question": 'Which, of "these",\nis a gas?',
    "Correct Answer": "neon\n",
    "Incorrect Answer 1": "iron",
    "Incorrect Answer 2": "salt",
    "Incorrect Answer 3": 12,
}
FUNCTION = {"task_id": "T/0", "prompt": "def f():\n", "entry_point": "f", "test": "def check(f): pass"}
CONTEST = {
    "question_id": "abc1_a",
    "question_content": "Print 1.",
    "public_test_cases": json.dumps([{"input": "", "output": "1", "testtype": "stdin"}]),
    "private_test_cases": "[]",
}


def write(path, records):
    if path.suffix == ".parquet":
        rows = [{key: str(value) for key, value in record.items()} for record in records]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records), [""] * 5])
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def cases(name, *data, **options):
    return load_task(name, TOKENIZER, data=data, allow_code=True, **options).cases


@pytest.mark.parametrize(
    ("name", "record", "label", "answer"),
    [
        ("math500", {**SUM, "unique_id": "test/1.json", "solution": "…"}, "test/1.json", "72"),
        ("gsm8k", {"question": SUM["problem"], "answer": "So 3, 4.\n#### 1,200", "id": 0}, "0", "1200"),
        ("aime24", {"ID": "2024-I-1", "Problem": SUM["problem"], "Answer": 72}, "2024-I-1", "72"),
        ("aime25", {"id": "a", "problem": SUM["problem"], "expected_answer": "0"}, "a", "0"),
        ("hmmt", {**SUM, "problem_idx": 3, "answer": "1, 2"}, "3", "1, 2"),
    ],
)
def test_published_fields(tmp_path, name, record, label, answer):
    task = load_task(name, TOKENIZER, data=[write(tmp_path / "a.jsonl", [record])])
    (case,) = task.cases
    assert (case.id, case.answer, case.fact) == (f"{name}/{label}", answer, None)
    assert case.prompt_length == len(case.tokens)
    assert task.counts_truncation and not task.greedy
    text = TOKENIZER.decode(case.tokens)
    assert text.startswith("<|im_start|>user\nWhat is 70 + 2?") and text.endswith("assistant\n")


def test_choices_are_shuffled_by_question_whatever_the_file(tmp_path):
    records = [{**CHOICE, "Question": f"{CHOICE['Question']} {number}"} for number in range(24)]
    found = cases("gpqa-diamond", write(tmp_path / "a.jsonl", records))
    assert {case.answer for case in found} == set("ABCD")
    for case in found:
        assert f"({case.answer}) neon\n" in TOKENIZER.decode(case.tokens)
    assert cases("gpqa-diamond", write(tmp_path / "b.csv", records[::-1])) == found[::-1]
    assert cases("gpqa-diamond", write(tmp_path / "c.parquet", records), limit=5) == found[:5]


@pytest.mark.parametrize(
    ("name", "data", "record", "asked"),
    [
        ("math500", [], SUM, ("HuggingFaceH4/MATH-500", None, "test")),
        ("gsm8k", ["hf:openai/gsm8k"], SUM, ("openai/gsm8k", "main", "test")),
        ("gsm8k", ["hf:openai/gsm8k@train[:5]"], SUM, ("openai/gsm8k", "main", "train[:5]")),
        ("hmmt", ["hf:me/set:big@dev"], SUM, ("me/set", "big", "dev")),
        ("gpqa-diamond", [], CHOICE, ("Idavidrein/gpqa", "gpqa_diamond", "train")),
        ("humaneval", [], FUNCTION, ("openai/openai_humaneval", None, "test")),
    ],
)
def test_hub_names(monkeypatch, name, data, record, asked):
    requests = []

    def load_dataset(name, config, split):
        requests.append((name, config, split))
        return datasets.Dataset.from_list([record])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(cases(name, *data)) == 1
    assert requests == [asked]


def test_livecodebench_releases(monkeypatch, tmp_path):
    def download(repository, file, repo_type):
        assert (repository, repo_type) == ("livecodebench/code_generation_lite", "dataset")
        if file == "test9.jsonl":
            raise FileNotFoundError("No such file.")
        return write(tmp_path / file, [{**CONTEST, "question_id": file}])

    def files(*data):
        return [case.id.removeprefix("livecodebench/") for case in cases("livecodebench", *data)]

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert files() == ["test6.jsonl"]
    assert files("hf:livecodebench/code_generation_lite:release_v2") == ["test.jsonl", "test2.jsonl"]
    with pytest.raises(KvpopError, match="names no release"):
        files("hf:livecodebench/code_generation_lite:new")
    with pytest.raises(KvpopError, match=r"Cannot load .*No such file"):
        files("hf:livecodebench/code_generation_lite:v9")


@pytest.mark.parametrize(
    ("name", "file", "records", "cause"),
    [
        ("math500", "a.jsonl", [SUM, {"problem": "Why?"}], "line 2: .*`answer`"),
        ("math500", "a.jsonl", [{**SUM, "answer": " "}], "`answer` is empty"),
        ("math500", "a.jsonl", [{**SUM, "answer": [1]}], "must be a string"),
        ("gsm8k", "a.jsonl", [{**SUM, "answer": "So\n#### "}], "nothing after ####"),
        ("math500", "a.jsonl", [SUM, SUM], "line 2: .*line 1 is the case"),
        ("math500", "a.xlsx", [SUM], "Use .jsonl"),
        ("gpqa-diamond", "a.csv", [CHOICE, SUM], "row 3: It has 2 cell"),
        ("livecodebench", "a.jsonl", [{**CONTEST, "public_test_cases": "[]"}], "no tests"),
        ("livecodebench", "a.jsonl", [{**CONTEST, "private_test_cases": "abcd"}], "private.*Cannot read"),
        ("mth500", "a.jsonl", [SUM], "Choose from: passcode.*math500"),
    ],
)
def test_bad_input(tmp_path, name, file, records, cause):
    with pytest.raises(KvpopError, match=cause):
        cases(name, write(tmp_path / file, records))


@pytest.mark.parametrize("name", ["humaneval", "livecodebench"])
def test_code_needs_the_flag_before_anything_is_read(name):
    with pytest.raises(KvpopError, match="--allow_code"):
        load_task(name, TOKENIZER, data=["missing.jsonl"])


def test_two_competitions_are_pooled_though_they_number_their_problems_alike(monkeypatch):
    def load_dataset(name, config, split):
        return datasets.Dataset.from_list([{"problem": name, "answer": "1", "problem_idx": 1}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert [len(cases(name)) for name in ("aime25-26", "hmmt25", "hmmt")] == [2, 2, 1]


def test_only_the_medium_problems(tmp_path):
    records = [CONTEST | {"question_id": level, "difficulty": level} for level in ("easy", "Medium", "hard")]
    (case,) = cases("livecodebench-medium", write(tmp_path / "a.jsonl", records))
    assert case.id == "livecodebench-medium/Medium"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (
            "a.csv",
            "problem;answer\nBoth?;1, 5\nHalf of 3?;1,5\n",
            "row 3: The answer 1,5 may be one number or two",
        ),
        ("a.jsonl", '{"problem": "Half of 3?", "answer": NaN}', "line 1: `answer` is nan"),
    ],
)
def test_an_answer_that_a_table_has_garbled_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(KvpopError, match=cause):
        cases("math500", str(tmp_path / name))
