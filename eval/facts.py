"""Recall of six kinds of fact. Each text states one of each, is read once, and is then asked all six questions.

That costs a sixth of `kvpop eval --task fact-name ...`, whose wordings and values these are.

Usage: python eval/facts.py --book BOOK.txt --output FOLDER
"""

import copy
import sys
from contextlib import nullcontext
from pathlib import Path
from random import Random

import torch
from transformers import DynamicCache

import kvpop
from kvpop.cli.models import Precision, open_model
from kvpop.cli.options import run
from kvpop.eval.tasks.filler import read_filler
from kvpop.eval.tasks.probes.builder import Builder
from kvpop.eval.tasks.probes.facts import FACTS
from kvpop.eval.tasks.probes.probe import Probe, Script
from kvpop.export.shipped import DEFAULT_MODEL
from kvpop.hf.cache import cache_argument
from kvpop.hf.models import load_tokenizer
from kvpop.journal import Journal


def questions(number, tokenizer, filler, length):
    """The tokens that all six cases of a text share, and for each kind its further tokens and its answer."""
    random = Random(f"facts/{number}")
    scripts = {name: probe.write(random, str) for name, probe in FACTS.items()}
    statements = random.sample([script.statements[0] for script in scripts.values()], len(scripts))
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
    texts: int = 16,
    length: int = 4096,
    memory: int = 5_898_240,
    model: str = DEFAULT_MODEL,
    dtype: Precision = "bfloat16",
) -> None:
    """Write the replies to rows.jsonl, going on after a stop, and the counts to table.md.

    Args:
        book: The filler.
        output: A folder.
        texts: How many.
        length: Tokens in a text.
        memory: Bytes a sequence.
        model: One that has shipped scorers.
        dtype: The model's.
    """
    arms = {
        "dense": None,
        "random": {"policy": "random", "protect_prompt": 34},
        "pretrained": {"policy": "pretrained"},
        "pretrained, 4 bits": {"policy": "pretrained", "bits": 4},
    }
    network, tokenizer = open_model(model, "cpu", dtype), load_tokenizer(model)
    filler, journal = read_filler([book], tokenizer, length), Journal(Path(output, "rows.jsonl"), "facts", 1)
    done = {(row["text"], row["arm"]) for row in journal.read()}
    for number in range(texts):
        text, asked = questions(number, tokenizer, filler, length)
        for arm, settings in arms.items():
            if (number, arm) in done:
                continue
            block = (
                kvpop.attach(network, memory=memory, **settings) if settings else nullcontext(DynamicCache())
            )
            with block as cache:
                argument, rows = cache_argument(network), []
                network(torch.tensor([text]), logits_to_keep=1, **{argument: cache})
                for kind, (closing, answer) in asked.items():
                    prompt, probe = torch.tensor([text + closing]), FACTS[kind]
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
            journal.append([{"text": number, "arm": arm, **row} for row in rows])
    Path(output, "table.md").write_text(table(list(journal.read()), arms), encoding="utf-8")


def table(rows, arms):
    right = {
        arm: {(row["text"], row["kind"]) for row in rows if row["arm"] == arm and row["right"]}
        for arm in arms
    }
    lines = [["Kind", "Facts", *arms], ["---"] * (2 + len(arms))]
    for kind in [*FACTS, ""]:
        asked = {(row["text"], row["kind"]) for row in rows if row["kind"].startswith(kind)}
        known = asked & right["dense"]
        cells = [f"{len(asked & right[arm])} ({len(known & right[arm])})" for arm in list(arms)[1:]]
        lines.append([kind or "all", str(len(asked)), str(len(known)), *cells])
    note = "\nCells count right answers; in brackets, those that the dense model also gave.\n"
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + note


if __name__ == "__main__":
    run(main, "facts", sys.argv[1:])
