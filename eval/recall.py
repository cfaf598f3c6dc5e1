"""Several probes in one text: it holds the statements of all, is read once, and is then asked each one's question.

That costs a fraction of `kvpop eval --task ...`, whose wordings, values and grading these are.

Usage: python eval/recall.py --book BOOK.txt --output FOLDER
"""

import copy
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import astuple
from pathlib import Path
from random import Random
from statistics import fmean

import torch
from transformers import DynamicCache

import kvpop
from kvpop.cli.options import run
from kvpop.errors import KvpopError
from kvpop.eval.settings import Precision
from kvpop.eval.statistics import estimate
from kvpop.eval.tasks.probes import PROBES
from kvpop.eval.tasks.probes.builder import Builder
from kvpop.eval.tasks.probes.facts import FACTS
from kvpop.eval.tasks.probes.filler import read_filler
from kvpop.eval.tasks.probes.probe import Probe, Script
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.cache import cache_argument
from kvpop.hf.models import load_tokenizer
from kvpop.journal import Journal
from kvpop.workflows.models import open_model

ARMS = {
    "dense": None,
    "random": {"policy": "random", "protect_prompt": 34, "bits": 16},
    "pretrained": {"policy": "pretrained", "bits": 16},
    "pretrained, 4 bits": {"policy": "pretrained", "bits": 4},
}


def questions(number, tasks, tokenizer, filler, length):
    """The tokens that all cases of a text share, and for each task its further tokens and its answer."""
    random = Random(f"facts/{number}")
    scripts = {name: PROBES[name].write(random, str) for name in tasks}
    # Shuffled together, but each task's own statements keep their order.
    turns = [own for script in scripts.values() for own in [iter(script.statements)] * len(script.statements)]
    statements = [next(own) for own in random.sample(turns, len(turns))]
    values = [value for script in scripts.values() for value in script.values]
    together = Probe(lambda *_: Script(statements, "", "", None, values), bool, 0)
    builder = Builder("facts", together, tokenizer, length)
    closing = builder.closing(Script([], "", "", None, []))
    text = builder.case(number, filler).tokens[: -len(closing)]
    return text, {name: (builder.closing(script), script.answer) for name, script in scripts.items()}


@torch.no_grad()
def main(
    *,
    book: str,
    output: str,
    tasks: Sequence[str] = tuple(FACTS),
    arms: Sequence[str] = tuple(ARMS),
    texts: int = 16,
    length: int = 4096,
    memory: int = 5_898_240,
    model: str = DEFAULT_MODEL,
    dtype: Precision = "bfloat16",
) -> None:
    """Write the replies to rows.jsonl, going on after a stop, and the counts to table.md.

    Args:
        book: The filler.
        output: A folder, which holds the replies under one choice of tasks, length, memory, model and dtype.
        tasks: Probes of `kvpop eval`.
        arms: The caches to compare with dense, which always runs.
        texts: How many.
        length: Tokens in a text.
        memory: Bytes a sequence.
        model: One that has shipped scorers.
        dtype: The model's.
    """
    arms = list(dict.fromkeys(["dense", *arms]))
    journal = Journal(Path(output, "rows.jsonl"), "facts", 1)
    settings = f"{model} in {dtype}, {memory} bytes, {length} tokens of {Path(book).name}: {', '.join(tasks)}"
    if others := {row.get("settings", settings) for row in journal.read()} - {settings}:
        raise KvpopError(
            f"{output} holds replies under other settings ({others.pop()}). Give another --output."
        )
    network = open_model(model, "cpu", dtype)
    tokenizer = load_tokenizer(model)
    filler = read_filler([book], tokenizer, length)
    done = {(row["text"], row["arm"]) for row in journal.read()}
    for number in range(texts):
        text, asked = questions(number, tasks, tokenizer, filler, length)
        for arm in arms:
            if (number, arm) in done:
                continue
            block = (
                kvpop.attach(network, memory=memory, **ARMS[arm])
                if ARMS[arm]
                else nullcontext(DynamicCache())
            )
            with block as cache:
                argument = cache_argument(network)
                rows = []
                network(torch.tensor([text]), logits_to_keep=1, **{argument: cache})
                for kind, (closing, answer) in asked.items():
                    prompt = torch.tensor([text + closing])
                    probe = PROBES[kind]
                    options = {
                        "max_new_tokens": probe.new_tokens,
                        "do_sample": False,
                        argument: copy.deepcopy(cache),
                    }
                    tokens = network.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
                    reply = tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)
                    rows.append(
                        {"kind": kind, "answer": answer, "reply": reply, "right": probe.judge(answer, reply)}
                    )
            journal.append([{"settings": settings, "text": number, "arm": arm, **row} for row in rows])
    rows = [row for row in journal.read() if row["text"] < texts]
    Path(output, "table.md").write_text(table(rows, tasks, arms), encoding="utf-8")


def table(rows, tasks, arms):
    right = {
        arm: {(row["text"], row["kind"]) for row in rows if row["arm"] == arm and row["right"]}
        for arm in arms
    }
    lines = [["Task", "Cases", *arms], ["---"] * (2 + len(arms))]
    for kind in [*tasks, ""]:
        asked = {(row["text"], row["kind"]) for row in rows if row["kind"].startswith(kind)}
        known = asked & right["dense"]
        cells = [f"{len(asked & right[arm])} ({len(known & right[arm])})" for arm in arms[1:]]
        lines.append([kind or "all", str(len(asked)), str(len(known)), *cells])
    texts = {row["text"] for row in rows}
    shares = []
    for arm in arms:
        scores = {text: fmean((text, kind) in right[arm] for kind in tasks) for text in texts}
        shares.append("{:.0%} [{:.0%}, {:.0%}]".format(*astuple(estimate(scores, accuracy=True))))
    lines.append(["share right", "", *shares])
    note = (
        "\nCells count right answers; in round brackets, those that the dense model also gave.\n"
        "Square brackets hold 95% intervals over texts.\n"
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + note


if __name__ == "__main__":
    run(main, "recall", sys.argv[1:])
