"""The share of a document's help that several caches keep, on files of look-ups.

It is `kvpop eval --task lookup`, with a size for each cache and a column for each file.

Usage: python eval/lookups/measure.py --data A.jsonl B.jsonl --output FOLDER
"""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import kvpop
from kvpop.cli.options import run
from kvpop.errors import KvpopError
from kvpop.eval.answers import Bounds, answers_loss
from kvpop.eval.statistics import share_kept
from kvpop.eval.tasks.lookups import load_lookups
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.layers import placement_of
from kvpop.hf.models import load_tokenizer
from kvpop.journal import Journal
from kvpop.workflows.models import open_model

LENGTH = 4096
# A policy, its bits, and what the dense cache's bytes at LENGTH are divided by.
CACHES = {
    "pretrained": ("pretrained", 4, 16),
    "rounding": ("streaming", 4, 16),
    "random": ("random", 16, 16),
    "random-quarter": ("random", 16, 4),
}
KVZIP = "kvzip+"


@torch.no_grad()
def main(
    *,
    data: Sequence[str],
    output: str,
    model: str = DEFAULT_MODEL,
    caches: Sequence[str] = tuple(CACHES),
    limit: int | None = None,
    kvpress: str = "",
) -> None:
    """Write the losses to rows.jsonl, going on after a stop, and the shares to table.md.

    Args:
        data: Files of documents with questions.
        output: A folder, which holds the rows of one model.
        model: One that has shipped scorers. It runs in bf16.
        caches: Those to measure, of pretrained, rounding, random and random-quarter. Any other word is a policy.
        limit: How many documents of each file, from the start.
        kvpress: A Python that has kvpress. With it, KVzip+ is measured too.
    """
    journal = Journal(Path(output, "rows.jsonl"), "lookups", 1)
    if others := {row["model"] for row in journal.read()} - {model}:
        raise KvpopError(f"{output} holds rows of {others.pop()}. Give another --output.")
    network = open_model(model, "cpu", "bfloat16")
    tokenizer = load_tokenizer(model)
    dense_bytes = placement_of(network).shape.dense_bytes(LENGTH, network.dtype.itemsize)
    for path in data:
        for case in load_lookups(tokenizer, [path], LENGTH, limit):
            document = {"model": model, "file": Path(path).stem, "case": case.id}
            done = {row["cache"]: row for row in journal.read() if document.items() <= row.items()}
            if done:
                bounds = {name: next(iter(done.values()))[name] for name in Bounds._fields}
            else:
                bounds = Bounds.of(network, case.tokens, case.questions)._asdict()
            for label in (*caches, *[KVZIP] * bool(kvpress)):
                if label in done:
                    continue
                policy, bits, saving = CACHES.get(label, (label, *CACHES["pretrained"][1:]))
                memory = dense_bytes // saving
                if label == KVZIP:
                    measured = with_kvzip(kvpress, model, case, memory)
                else:
                    measured = with_kvpop(network, case, policy, memory, bits)
                journal.append(
                    [{**document, "tokens": len(case.tokens), **bounds, "cache": label, **measured}]
                )
    Path(output, "table.md").write_text(table(list(journal.read())), encoding="utf-8")


def with_kvpop(network, case, policy, memory, bits):
    with kvpop.attach(network, policy, memory=memory, bits=bits, protect_prompt=False) as cache:
        loss = answers_loss(network, cache, case.tokens, case.questions)
        return {"nbytes": cache.nbytes, "peak_bytes": cache.nbytes, "loss": loss}


def with_kvzip(python, model, case, memory):
    job = {"model": model, "document": case.tokens, "questions": case.questions, "memory": memory}
    command = [python, Path(__file__).with_name("kvzip.py")]
    return json.loads(subprocess.check_output(command, input=json.dumps(job), text=True))


def table(rows):
    files = list(dict.fromkeys(row["file"] for row in rows))
    lines = [["Cache", "Bytes", "At its peak", *files], ["---"] * (3 + len(files))]
    for label in dict.fromkeys(row["cache"] for row in rows):
        own = [row for row in rows if row["cache"] == label]
        cells = [kept([row for row in own if row["file"] == file]) for file in files]
        sizes = [f"{max(row[name] for row in own):,}" for name in ("nbytes", "peak_bytes")]
        lines.append([label, *sizes, *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def kept(rows):
    if not rows:
        return ""
    gains = {row["case"]: row["blind_loss"] - row["loss"] for row in rows}
    helps = {row["case"]: row["blind_loss"] - row["dense_loss"] for row in rows}
    share = share_kept(gains, helps)
    interval = "" if share.low is None else f" [{100 * share.low:.0f}, {100 * share.high:.0f}]"
    return f"{share.value:.0%}{interval}"


if __name__ == "__main__":
    run(main, "lookups", sys.argv[1:])
