"""The settings under `data:` in a training config, and the batches that they give."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import count
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from kvpop.data import Batches, Corpus, TrainingBatch, collate, load_corpus, with_facts
from kvpop.data.sources import named, names_of
from kvpop.errors import KvpopError
from kvpop.hf.configs import trained_length
from kvpop.hf.source import ModelSource
from kvpop.train.recipe import Recipe
from kvpop.train.settings import check_booleans


@dataclass(eq=False)
class TextData(LightningDataModule):
    """The text to train on.

    Args:
        train: Sources: JSON, CSV, Parquet or text files, folders, hf:NAME, builtin:docs or builtin:code.
            From Python also a datasets.Dataset or a list of records.
        validation: Sources to validate on. Without any, some documents are split off the training set.
        validation_fraction: The share of documents to split off.
        length: Tokens in a sequence, at most.
        batch_size: Sequences in each process's batch.
        packing: Fill a sequence with several documents instead of padding.
        train_limit: Train on this many pieces of text, drawn from each source in turn.
        train_pool: With train_limit, draw from about this many tokens at the start of each file, or from four times
            the limit if that is more. With null, all the data is read first.
        facts: The share of training documents that get made-up facts, stated once and asked for much later.
        validation_limit: How many pieces to validate on.
    """

    train: str | list[str]
    validation: str | list[str] = field(default_factory=list)
    validation_fraction: float = 0.05
    length: int = 1024
    batch_size: int = 1
    packing: bool = False
    train_limit: int | None = None
    facts: float = 0.75
    validation_limit: int | None = 16
    train_pool: int | None = 2_000_000

    def __post_init__(self) -> None:
        super().__init__()
        check_booleans(self, "data.")
        self.train = named(self.train)
        self.validation = named(self.validation)
        self._loaded_for: Recipe | None = None
        for name in ("length", "batch_size", "train_limit", "validation_limit", "train_pool"):
            if getattr(self, name) is not None and getattr(self, name) < 1:
                raise KvpopError(f"data.{name} must be 1 or more; got {getattr(self, name)}.")
        if not 0 <= self.facts <= 1:
            raise KvpopError(f"data.facts must be a share from 0 to 1; got {self.facts}.")

    def settings(self) -> dict[str, Any]:
        """Return the arguments as plain data, with only the names of records that are in memory."""
        arguments = {each.name: getattr(self, each.name) for each in fields(self)}
        return arguments | {"train": names_of(self.train), "validation": names_of(self.validation)}

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        module: Any = self.trainer.lightning_module
        self.resumed = {"step": 0, "rows": 0}
        if self._loaded_for is not module.recipe:
            self.load(module.recipe, module.source, int(os.environ.get("PL_GLOBAL_SEED", 0)))

    def load(self, recipe: Recipe, model: ModelSource, seed: int) -> None:
        """Read and check everything, before the model loads."""
        if self.length <= recipe.budget:
            raise KvpopError(
                f"data.length ({self.length}) is not above model.budget ({recipe.budget}), so nothing would ever "
                "be evicted. Raise the length or lower the budget."
            )
        self.seed = seed
        tokenizer = model.tokenizer

        def read(sources: str | list[str], **limits: int | None) -> Corpus:
            sources = sources if isinstance(sources, list) else [sources]
            return load_corpus(sources, tokenizer, length=self.length, min_length=recipe.budget + 1, **limits)

        pool = None
        if self.train_limit and self.train_pool:
            pool = max(4 * self.train_limit, self.train_pool // self.length)
        train = read(self.train, limit_each=pool)
        if self.validation:
            self.held_out = read(self.validation, limit=self.validation_limit)
        else:
            # Not the run's seed: runs that differ only in it are compared on the same documents.
            train, held_out = train.split(self.validation_fraction, seed=0)
            self.held_out = held_out.take(self.validation_limit or len(held_out))
        if self.train_limit is not None:
            train = train.shuffled(seed=0).balanced().take(self.train_limit)
        self.corpus = train.edited(partial(with_facts, tokenizer=tokenizer, share=self.facts))
        limit = trained_length(model.config)
        if max(self.corpus.lengths.max(), self.held_out.lengths.max()) > limit:
            raise KvpopError(
                f"Scorers learn from the dense model, which is sound only for {limit} tokens. "
                "Lower data.length to that."
            )
        if recipe.protect_prompt is True:
            for corpus in (self.corpus, self.held_out):
                for document in corpus:
                    recipe.even_budget().protected(document.prompt_length)
        self.batches = Batches(
            self.corpus, batch_size=self.batch_size, length=self.length, packing=self.packing, seed=seed
        )
        self._loaded_for = recipe

    def state_dict(self) -> dict[str, int]:
        """Count rows apart from steps, because a run may go on with another number of them in a step."""
        trainer = self.trainer
        assert trainer is not None
        rows_per_step = trainer.accumulate_grad_batches * trainer.world_size * self.batch_size
        rows = self.resumed["rows"] + (trainer.global_step - self.resumed["step"]) * rows_per_step
        return {"step": trainer.global_step, "rows": rows}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.resumed = state_dict

    def train_dataloader(self) -> "_TrainingBatches":
        assert self.trainer is not None
        return _TrainingBatches(self, self.trainer)

    def val_dataloader(self) -> "OneByOne":
        assert self.trainer is not None
        return OneByOne(self.held_out, self.trainer)


@dataclass
class _TrainingBatches:
    """Derives each batch from the seed, the rows before it and the rank, so all ranks resume from one number."""

    data: TextData
    trainer: Trainer

    def __len__(self) -> int:
        return self.trainer.max_steps * self.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[TrainingBatch]:
        seen = self.data.state_dict()["rows"]
        for index in count():
            yield self.data.batches.get(index, self.trainer.global_rank, self.trainer.world_size, seen)


@dataclass
class OneByOne:
    """Yields one document a batch, with its weight. Ranks must take equally many, so the spare ones weigh nothing."""

    corpus: Corpus
    trainer: Trainer

    def __len__(self) -> int:
        return -(-len(self.corpus) // self.trainer.world_size)

    def __iter__(self) -> Iterator[tuple[TrainingBatch, float]]:
        ranks = self.trainer.world_size
        for index in range(self.trainer.global_rank, len(self) * ranks, ranks):
            document = self.corpus[index % len(self.corpus)]
            weight = float(index < len(self.corpus))
            yield collate([[document]]), weight
