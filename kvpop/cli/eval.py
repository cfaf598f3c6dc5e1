"""`kvpop eval`."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from rich.console import Console
from rich.filesize import decimal
from rich.progress import track
from rich.table import Column, Table
from rich.text import Text

from kvpop.cli.models import Precision, model_name, open_model
from kvpop.cli.options import run
from kvpop.data import load_corpus
from kvpop.errors import KvpopError
from kvpop.eval.kl import KlTask
from kvpop.files import atomic_path
from kvpop.hf.models import describe, load_tokenizer
from kvpop.hf.policies import load_policy

FORMAT, FORMAT_VERSION = "kvpop-results", 1


def evaluate(
    *,
    policy: list[str],
    data: list[str],
    task: Literal["kl"] = "kl",
    model: str = "",
    budget: int | None = None,
    sinks: int | None = None,
    window: int | None = None,
    protect_prompt: bool | int | Literal["own"] = True,
    length: int = 1024,
    limit: int | None = None,
    seed: int = 0,
    allow_other_weights: bool = False,
    device: str = "auto",
    dtype: Precision = "auto",
    output: str = "",
) -> None:
    """Compare policies with the dense model, at the same budget and on the same text.

    Args:
        policy: Baselines' names and exports. random is always among them.
        data: JSON Lines, Parquet or text files, folders, hf:NAME or builtin:NAME.
        task: kl is the teacher-forced KL and top-1 agreement, from the first eviction on.
        model: A Hub id or a folder. This and the next three default to the first export's.
        budget: Slots for each KV head.
        sinks: Leading tokens that always stay.
        window: Newest tokens that always stay.
        protect_prompt: true, false or a count of leading tokens for all policies; own gives each its default.
        length: Tokens of each document, at most.
        limit: Use the first this many documents.
        seed: For random.
        allow_other_weights: Accept scorers that were trained for other weights of the same shape.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU and float32 on the CPU.
        output: A JSON file for each document's result.
    """
    policies = {name: load_policy(name) for name in ["random", *policy]}
    name = model_name(model, list(policies.values()))
    leader = next((loaded for loaded in policies.values() if loaded.export is not None), policies["random"])
    shared = leader.budget(budget, sinks, window, False)
    protection = None if protect_prompt == "own" else protect_prompt
    budgets = {
        key: loaded.budget(shared.slots, shared.sinks, shared.window, protection)
        for key, loaded in policies.items()
    }
    if length <= shared.slots:
        raise KvpopError(
            f"--length {length} is not above the budget of {shared.slots}, so nothing would be evicted."
        )
    documents = list(
        load_corpus(data, load_tokenizer(name), length=length, min_length=shared.slots + 1, limit=limit)
    )
    for limits in budgets.values():
        for document in documents:
            limits.protected(document.prompt_length)
    network = open_model(name, device, dtype)
    backbone = describe(network)
    for key, loaded in policies.items():
        loaded.check_backbone(backbone, allow_other_weights)
        loaded.policy.bind(backbone.shape, budgets[key], seed, network.device)

    kl_task, rows = KlTask(network, documents), []
    progress = Console(stderr=True)
    for index in track(range(len(documents)), "Evaluating", console=progress, transient=True):
        for key, loaded in policies.items():
            result = kl_task.run(index, loaded, budgets[key], seed, allow_other_weights)
            settings = {"policy": key, "document": documents[index].id, **vars(budgets[key])}
            rows.append(settings | result._asdict())
    title = (
        f"{name}: {len(documents)} documents of up to {length} tokens, "
        f"budget {shared.slots} (sinks {shared.sinks}, window {shared.window})"
    )
    _print_table(title, rows)
    if output:
        header = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "task": task,
            "model": name,
            "seed": seed,
        }
        with atomic_path(Path(output)) as draft:
            draft.write_text(
                json.dumps({**header, "length": length, "rows": rows}, indent=1), encoding="utf-8"
            )


def _print_table(title: str, rows: list[dict[str, Any]]) -> None:
    by_policy: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        by_policy.setdefault(row["policy"], []).append(row)
    null = fmean(row["kl"] for row in by_policy["random"])
    numbers = [Column(name, justify="right") for name in ("KL", "of random's", "top-1", "cache")]
    table = Table(Column("policy", overflow="fold"), "prompt kept", *numbers, title=Text(title))
    for name, own in by_policy.items():
        kl, protection = fmean(row["kl"] for row in own), own[0]["protect_prompt"]
        table.add_row(
            Text(name),
            "yes" if protection is True else f"{protection} tokens" if protection else "no",
            f"{kl:.4f}",
            f"{kl / null:.2f}" if null > 0 else "-",
            f"{fmean(row['top1'] for row in own):.1%}",
            decimal(max(row["nbytes"] for row in own)),
        )
    Console().print(table)


def main(argv: list[str]) -> None:
    run(evaluate, "eval", argv)
