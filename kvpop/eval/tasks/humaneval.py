"""HumanEval: complete a function so that its asserts hold."""

from kvpop.data.readers import Record
from kvpop.eval.tasks.entries import Problem, text_field
from kvpop.eval.tasks.execution import Limits
from kvpop.eval.tasks.extraction import code_blocks, last_defining

_REQUEST = "Complete this Python function. Reply with the whole function in one code block."


def problem(record: Record) -> Problem:
    answer = {name: text_field(record, name) for name in ("prompt", "test", "entry_point")}
    return Problem(f"{_REQUEST}\n\n```python\n{answer['prompt'].strip()}\n```", answer)


def judge(limits: Limits, answer: dict[str, str], reply: str) -> bool:
    blocks = code_blocks(reply)
    whole = last_defining(blocks, answer["entry_point"])
    # The prompt runs in either case: it has the imports and helpers that the function and the test use.
    sources = [answer["prompt"], whole] if whole else [f"{answer['prompt']}\n{blocks[-1]}"]
    return limits.value([*sources, answer["test"]], f"check({answer['entry_point']})") is not None
