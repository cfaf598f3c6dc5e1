"""Quality against bytes, for kvpop and its peers on the same tokens.

Usage: python eval/by_bytes/measure.py --data TRACES.jsonl --peers PYTHON --output FOLDER
"""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import kvpop
from kvpop.cli.options import run
from kvpop.data import load_corpus
from kvpop.eval.kl import TeacherForcing
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.configs import shape_of
from kvpop.hf.models import load_tokenizer
from kvpop.journal import Journal
from kvpop.workflows.models import open_model

LENGTH = 4096
SCORED = 256
SHARES = (32, 16, 8, 4)
OURS = {
    "random": {"policy": "random", "protect_prompt": 64, "bits": 16},
    "kvpop, 16 bits": {"policy": "pretrained", "bits": 16},
    "kvpop, 4 bits": {"policy": "pretrained", "bits": 4},
}


def main(*, data: str, output: str, peers: str = "", texts: int = 6, ours: bool = True) -> None:
    """Add to rows.jsonl the KL of each text's last 256 tokens of 4,096, in bf16. It goes on after a stop.

    Args:
        data: Texts.
        output: A folder.
        peers: A Python that has kvpress and hqq.
        texts: How many.
        ours: Whether to measure kvpop.
    """
    model = open_model(DEFAULT_MODEL, "cpu", "bfloat16")
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    dense_bytes = shape_of(model.config).dense_bytes(LENGTH, model.dtype.itemsize)
    sizes = [dense_bytes // share for share in SHARES]
    journal = Journal(Path(output, "rows.jsonl"), "by-bytes", 1)
    done = {(row["text"], row["cache"]) for row in journal.read()}
    for number, document in enumerate(
        load_corpus([data], tokenizer, length=LENGTH, min_length=LENGTH, limit=texts)
    ):
        tokens = document.tokens.tolist()
        rows = []
        if peers and (number, "kvpress TOVA") not in done:
            job = json.dumps({"model": DEFAULT_MODEL, "tokens": tokens, "scored": SCORED, "sizes": sizes})
            printed = subprocess.check_output([peers, Path(__file__).with_name("peers.py"), job], text=True)
            rows += map(json.loads, printed.splitlines())
        if (number, "dense") not in done:
            rows.append({"cache": "dense", "setting": dense_bytes, "nbytes": dense_bytes, "kl": 0.0})
        if ours and (missing := [name for name in OURS if (number, name) not in done]):
            text = TeacherForcing(model, tokens)
            for name, size in product(missing, sizes):
                with kvpop.attach(model, memory=size, **OURS[name]) as cache:
                    kl, _ = text.compare(cache, LENGTH - SCORED)
                    rows.append({"cache": name, "setting": size, "nbytes": cache.nbytes, "kl": kl})
        journal.append([{"text": number, **row} for row in rows])


if __name__ == "__main__":
    run(main, "by_bytes", sys.argv[1:])
