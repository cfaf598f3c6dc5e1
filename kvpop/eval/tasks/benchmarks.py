"""The benchmarks: where each is published, how its records read, and who judges a reply."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from kvpop.data import Prompt
from kvpop.data.readers import Record, located
from kvpop.data.sources import Entry
from kvpop.errors import KvpopError, shown
from kvpop.eval.tasks import gpqa, humaneval, livecodebench, maths
from kvpop.eval.tasks.entries import LIVECODEBENCH, Problem, read_entries, text_field
from kvpop.eval.tasks.execution import Limits
from kvpop.eval.tasks.task import Case, Task
from kvpop.hf.completion import encode


class Benchmark(NamedTuple):
    source: str
    problem: Callable[[Record], Problem]
    new_judge: Callable[[], Callable[[Any, str], bool]]
    runs_code: bool = False
    pooled_with: str = ""
    """A second source, whose problems count as the first's."""
    difficulty: str = ""
    """Only the records of this one count."""


_AIME26 = "hf:MathArena/aime_2026@train"
BENCHMARKS = {
    "math500": Benchmark("hf:HuggingFaceH4/MATH-500@test", maths.problem, maths.MathsJudge),
    "gsm8k": Benchmark("hf:openai/gsm8k:main@test", maths.problem, maths.MathsJudge),
    "aime24": Benchmark("hf:Maxwell-Jia/AIME_2024@train", maths.problem, maths.MathsJudge),
    "aime25": Benchmark("hf:math-ai/aime25@test", maths.problem, maths.MathsJudge),
    "hmmt": Benchmark("hf:MathArena/hmmt_feb_2025@train", maths.problem, maths.MathsJudge),
    "aime26": Benchmark(_AIME26, maths.problem, maths.MathsJudge),
    "gpqa-diamond": Benchmark("hf:Idavidrein/gpqa:gpqa_diamond@train", gpqa.problem, lambda: gpqa.judge),
    "humaneval": Benchmark(
        "hf:openai/openai_humaneval@test",
        humaneval.problem,
        lambda: partial(humaneval.judge, Limits()),
        runs_code=True,
    ),
    "livecodebench": Benchmark(
        f"hf:{LIVECODEBENCH}:v6@test",
        livecodebench.problem,
        lambda: partial(livecodebench.judge, Limits()),
        runs_code=True,
    ),
}
# Those of Random Attention's protocol.
BENCHMARKS |= {
    "aime25-26": BENCHMARKS["aime25"]._replace(pooled_with=_AIME26),
    "hmmt25": BENCHMARKS["hmmt"]._replace(pooled_with="hf:MathArena/hmmt_nov_2025@train"),
    "livecodebench-medium": BENCHMARKS["livecodebench"]._replace(
        source=f"hf:{LIVECODEBENCH}:release_v6@test", difficulty="medium"
    ),
}
_NEW_TOKENS = 32_768
_ID_FIELDS = ("unique_id", "task_id", "question_id", "record id", "id", "problem_idx")


def load_benchmark(
    name: str, tokenizer: Any, data: Sequence[str], limit: int | None, allow_code: bool
) -> Task:
    benchmark = BENCHMARKS[name]
    if benchmark.runs_code and not allow_code:
        raise KvpopError(
            f"{name} runs code that the model wrote, with your rights and in no security sandbox. "
            "Pass --allow_code to permit that, best inside a container."
        )
    # Otherwise every reply would be graded wrong, and nothing would say why.
    if benchmark.runs_code and Limits().value([], "1") is None:
        raise KvpopError(
            f"{name} cannot start Python in a clean environment. Use one that runs without PYTHONHOME."
        )
    if not tokenizer.chat_template:
        raise KvpopError(
            f"{name} needs a chat template, and this model has none. Use an instruction-tuned model."
        )
    sources = data or filter(None, [benchmark.source, benchmark.pooled_with])
    entries = (entry for source in sources for entry in read_entries(source, benchmark.source))
    entries = (entry for entry in entries if _has_difficulty(entry, benchmark.difficulty))
    cases = []
    places: dict[str, str] = {}
    for entry in islice(entries, limit):
        with located(entry.place):
            problem = benchmark.problem(entry.record)
            # Two competitions number their problems alike.
            published = {} if benchmark.pooled_with else entry.record
            case_id = f"{name}/{shown(_label(published, problem))}"
            # Rows are paired and resumed by id.
            if case_id in places:
                raise KvpopError(
                    f"{places[case_id]} is the case {case_id!r} too. Remove one or change its id."
                )
        places[case_id] = entry.place
        tokens = encode(tokenizer, Prompt(case_id, [{"role": "user", "content": problem.question}], None))
        cases.append(Case(case_id, tokens, len(tokens), problem.answer))
    if not cases:
        raise KvpopError(
            f"There are no problems in {', '.join(map(str, data))}. Give a source that has some."
        )
    return Task(name, cases, benchmark.new_judge(), _NEW_TOKENS)


def _has_difficulty(entry: Entry, wanted: str) -> bool:
    with located(entry.place):
        return not wanted or text_field(entry.record, "difficulty").strip().lower() == wanted


def _label(record: Record, problem: Problem) -> str:
    """Return the published id, or else one that stays the same when the file is renamed, cut or reordered."""
    published = (str(record[field]) for field in _ID_FIELDS if record.get(field) not in (None, ""))
    return next(published, hashlib.sha256(problem.question.encode()).hexdigest()[:12])
