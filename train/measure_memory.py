"""Measures the peak memory of small training runs on the CPU, each in a new process.

`length` compares 16,384 tokens with 2,048 at one budget; `formula` checks estimate_memory.py.
"""

import argparse
import logging
import multiprocessing
import os
import socket
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import transformers

from kvpop.bench.memory import peak_bytes
from kvpop.hf.models import load_config
from kvpop.hf.tiny import tiny_model, tiny_tokenizer
from kvpop.named_configs import PRESETS
from kvpop.train.config import TrainConfig, dotted
from kvpop.train.memory import Footprint, estimate
from kvpop.train.run import prepare
from kvpop.train.saving import SaveLast

Config = dict[str, Any]

# Qwen3-4B's proportions. The narrow one keeps bf16 bearable on a CPU that has no instructions for it.
_MODELS = {
    "wide": {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 48, "num_hidden_layers": 6},
    "narrow": {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "num_hidden_layers": 8},
}
_SHARED = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 4096,
    "tie_word_embeddings": True,
}


class Case(NamedTuple):
    model: str
    backbone: str
    scorer: str
    length: int
    checkpointing: bool = False
    precision: str = "32-true"
    ranks: int = 1

    def config(self, folder: Path) -> Config:
        # A full backbone's peak comes once AdamW's moments exist, in a batch that adds to earlier gradients.
        accumulated, batches = (2, 4) if self.backbone == "full" and self.model in _MODELS else (1, 1)
        return {
            "model": {
                "name": str(folder / self.model) if self.model in _MODELS else self.model,
                "budget": 128,
                "backbone": self.backbone,
                "scorer": self.scorer,
                "activation_checkpointing": self.checkpointing,
                # The paper's method holds both losses at once, which takes the most.
                **PRESETS.read("paper")["model"],
            },
            "data": {
                "train": str(folder / "text.txt"),
                "validation": str(folder / "text.txt"),
                "length": self.length,
            },
            "trainer": {
                "default_root_dir": str(folder / "run"),
                "accelerator": "cpu",
                "devices": self.ranks,
                "strategy": "fsdp2" if self.ranks > 1 else "auto",
                "precision": self.precision,
                "accumulate_grad_batches": accumulated,
                "max_epochs": 1,
                "limit_train_batches": batches,
                "limit_val_batches": 0,
                "enable_progress_bar": False,
                "logger": False,
            },
        }


_FORMULA_CASES = [
    Case("wide", "frozen", "mlp", 1024),
    Case("wide", "frozen", "mlstm", 2048, checkpointing=True),
    Case("narrow", "frozen", "mlp", 2048, checkpointing=True, precision="bf16-mixed"),
    Case("wide", "full", "mlp", 512),
    Case("wide", "full", "mlstm", 1024, checkpointing=True, ranks=2),
    Case("narrow", "full", "mlp", 1024, checkpointing=True, precision="bf16-mixed"),
]


def _peak_of_rank(case: Case, folder: Path, variables: dict[str, str]) -> int:
    os.environ.update(variables)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    def train(config: Config) -> None:
        trainer, module, data = prepare(TrainConfig.from_settings(dotted(config)))
        # A save would add copies that a GPU run makes on the host.
        trainer.callbacks = [each for each in trainer.callbacks if not isinstance(each, SaveLast)]
        trainer.fit(module, datamodule=data)

    # Libraries and kernels that load on first use belong to the idle process.
    train(case._replace(model="tiny:qwen3", length=256).config(folder))
    return peak_bytes(lambda: train(case.config(folder)), torch.device("cpu"))


def measure(case: Case, folder: Path) -> int:
    """The highest rank's peak in bytes, above its idle process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kvpop.train.run", "datasets"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(case.ranks, mp_context=context) as pool:
        peaks = [
            pool.submit(_peak_of_rank, case, folder, {"LOCAL_RANK": str(rank), "MASTER_PORT": str(port)})
            for rank in range(case.ranks)
        ]
        return max(peak.result() for peak in peaks)


def compare_lengths(folder: Path) -> None:
    print(
        "| Backbone | Scorer | 2,048 tokens, MiB | 16,384 tokens, MiB | Ratio |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for backbone, scorer in (("frozen", "mlp"), ("full", "mlstm")):
        short, long = (measure(Case("tiny:qwen3", backbone, scorer, n), folder) for n in (2048, 16384))
        _print_row(backbone, scorer, f"{short / 2**20:.0f}", f"{long / 2**20:.0f}", f"{long / short:.1f}")


def check_formula(folder: Path) -> None:
    for name, sizes in _MODELS.items():
        tiny_model("qwen3", dtype=torch.bfloat16, **sizes, **_SHARED).save_pretrained(folder / name)
        tiny_tokenizer().save_pretrained(folder / name)
    _print_row(*map(str.capitalize, Case._fields), "Measured, MiB", "Formula, MiB", "Error")
    print("|---" * (len(Case._fields) + 3) + "|")
    for case in _FORMULA_CASES:
        run = Footprint.of(case.config(folder))
        measured = measure(case, folder)
        estimated = sum(estimate(run, load_config(run.recipe.name)))
        _print_row(
            *case, f"{measured / 2**20:.0f}", f"{estimated / 2**20:.0f}", f"{estimated / measured - 1:+.0%}"
        )


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    checks = {"length": compare_lengths, "formula": check_formula}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    check = checks[parser.parse_args().check]
    transformers.logging.disable_progress_bar()
    with TemporaryDirectory() as name:
        folder = Path(name)
        # One token a byte, and a multiple of every length, so that all pieces are full.
        (folder / "text.txt").write_text(" ".join(str(n * n) for n in range(4000))[:16384])
        # The threshold makes glibc return each freed tensor, so that the resident set follows the live ones.
        os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", HF_DATASETS_CACHE=str(folder / "cache"))
        check(folder)


if __name__ == "__main__":
    main()
