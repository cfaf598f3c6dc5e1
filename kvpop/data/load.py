"""Loading a corpus: sources are tokenized once, into the `datasets` cache."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from kvpop.data.corpus import Corpus, write_corpus
from kvpop.data.pieces import Piece, cut_pieces
from kvpop.data.sources import open_source
from kvpop.errors import KvpopError
from kvpop.files import atomic_path

# Raise this whenever the same input would give another Arrow file.
_CACHE_VERSION = 2
_RECORDS_AT_ONCE = 64
_QUIET_SECONDS = 15


def load_corpus(
    sources: Sequence[str], tokenizer: Any, *, length: int, min_length: int = 2, limit: int | None = None
) -> Corpus:
    """The first `limit` pieces of `sources` that have `min_length` tokens or more.

    A source is a JSON Lines, Parquet or text file, a folder of them, `hf:owner/name[:config][@split]`,
    `builtin:docs` or `builtin:code`. A conversation is cut to its first `length` tokens; plain text is
    split into consecutive pieces of `length`.
    """
    import datasets
    from filelock import FileLock
    from tqdm.auto import tqdm

    names = [os.fspath(name) for name in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    _check_settings(names, length, min_length, limit)
    opened = [list(open_source(name)) for name in names]
    recipe = [
        _CACHE_VERSION,
        [[part.digest for part in parts] for parts in opened],
        length,
        min_length,
        limit,
    ]
    key = hashlib.sha256(json.dumps([recipe, _describe(tokenizer)], default=str).encode()).hexdigest()
    path = Path(datasets.config.HF_DATASETS_CACHE) / "kvpop" / f"{key[:32]}.arrow"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # One rank tokenizes while the others wait for its file.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                entries = ((entry for part in parts for entry in part.entries()) for parts in opened)
                pieces = cut_pieces(entries, tokenizer, length, _RECORDS_AT_ONCE if limit is None else 1)
                kept = islice(_long_enough(pieces, min_length, names), limit)
                progress = tqdm(kept, "Tokenizing", unit=" pieces", delay=_QUIET_SECONDS, disable=None)
                with progress, atomic_path(path) as draft:
                    write_corpus(progress, draft)
    except OSError as error:
        raise KvpopError(
            f"Cannot write tokenized data to {path.parent}: {error.strerror or error}. "
            "Set HF_DATASETS_CACHE to a writable folder with free space."
        ) from error
    return Corpus.open(path)


def _check_settings(names: list[str], length: int, min_length: int, limit: int | None) -> None:
    if not names:
        raise KvpopError("No data source was given. Name a file, a folder, hf:owner/name or builtin:docs.")
    if limit is not None and limit < 1:
        raise KvpopError(f"A limit of {limit} leaves no data. Give 1 or more, or no limit.")
    if length < 2:
        raise KvpopError(f"The sequence length must be 2 or more, not {length}.")
    if length < min_length:
        raise KvpopError(
            f"Documents are cut to {length} tokens, so the longest has at most {length}, and nothing would "
            f"be evicted at this budget: that takes {min_length}. Raise the length or lower the budget."
        )


def _long_enough(pieces: Iterable[Piece], min_length: int, names: list[str]) -> Iterator[Piece]:
    longest = 0
    for piece in pieces:
        longest = max(longest, len(piece.tokens))
        if len(piece.tokens) >= min_length:
            yield piece
    if longest < max(min_length, 1):
        raise KvpopError(
            f"The longest document in {', '.join(names)} has {longest} tokens, so nothing would be evicted "
            f"at this budget: that takes {min_length}. Use longer documents or lower the budget."
        )


def _describe(tokenizer: Any) -> list[Any]:
    """All that decides a tokenizer's output. Its name does not: a folder can be edited in place."""
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    return [
        type(tokenizer).__name__,
        rules,
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        tokenizer.split_special_tokens,
        tokenizer("a")["input_ids"],
    ]
