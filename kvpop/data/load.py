"""Loading a corpus: sources are tokenized once, into the `datasets` cache."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from kvpop.data.corpus import Corpus, write_corpus
from kvpop.data.pieces import Cutter, Piece, digest64
from kvpop.data.sources import DataSource, Records, Source, open_source
from kvpop.errors import KvpopError
from kvpop.files import atomic_path

# Raise this whenever the same input would give another Arrow file.
_CACHE_VERSION = 4
_QUIET_SECONDS = 15
# Tokenizing this many again takes seconds, and telling whether a huge source has changed may take longer.
_FEW_TOKENS = 2**22


def load_corpus(
    sources: Sequence[DataSource],
    tokenizer: Any,
    *,
    length: int,
    min_length: int = 2,
    limit: int | None = None,
    limit_each: int | None = None,
) -> Corpus:
    """Load the first `limit` pieces with `min_length` tokens or more, and at most `limit_each` from one file.

    A conversation is cut to its first `length` tokens; plain text is split into consecutive pieces of `length`.
    """
    import datasets
    from filelock import FileLock
    from tqdm.auto import tqdm

    given = [sources] if isinstance(sources, str | os.PathLike | Records) else sources
    listed = [source if isinstance(source, Records) else os.fspath(source) for source in given]
    names = list(map(str, listed))
    _check_settings(names, length, min_length, limit)
    parts = [(number, part) for number, source in enumerate(listed) for part in open_source(source)]
    cutter = Cutter(tokenizer, length, lazy=bool(limit or limit_each))
    pieces: Iterable[Piece] = islice(_long_enough(parts, cutter, min_length, limit_each, names), limit)
    most_pieces = min(limit or math.inf, (limit_each or math.inf) * len(parts))
    if most_pieces * length <= _FEW_TOKENS:
        pieces = list(pieces)
        content: list[Any] = [piece._replace(tokens=digest64([piece.tokens.tobytes()])) for piece in pieces]  # type: ignore[arg-type]
    else:
        digests = [(number, part.digest()) for number, part in parts]
        content = [digests, length, min_length, limit, limit_each, _describe(tokenizer)]
    key = hashlib.sha256(json.dumps([_CACHE_VERSION, content], default=str).encode()).hexdigest()
    # The text may be private, so users who share a cache each have their own copy.
    user = digest64([os.fsencode(os.path.expanduser("~"))]) % 2**32  # noqa: PTH111
    path = Path(datasets.config.HF_DATASETS_CACHE) / "kvpop" / f"{key[:32]}-{user:08x}.arrow"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # One rank tokenizes while the others wait for its file.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                progress = tqdm(pieces, "Tokenizing", unit=" pieces", delay=_QUIET_SECONDS, disable=None)
                with progress, atomic_path(path, private=True) as draft:
                    write_corpus(progress, draft)
    except OSError as error:
        raise KvpopError(
            f"Cannot write tokenized data to {path.parent}: {error.__cause__ or error}. "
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


def _long_enough(
    parts: list[tuple[int, Source]], cutter: Cutter, min_length: int, limit_each: int | None, names: list[str]
) -> Iterator[Piece]:
    longest = 0
    for number, part in parts:
        taken = 0
        for piece in cutter.pieces(part.entries()):
            longest = max(longest, len(piece.tokens))
            if len(piece.tokens) >= min_length:
                yield piece._replace(source=number)
                taken += 1
                if taken == limit_each:
                    break
    if longest < max(min_length, 1):
        raise KvpopError(
            f"The longest document in {', '.join(names)} has {longest} tokens, so nothing would be evicted "
            f"at this budget: that takes {min_length}. Use longer documents or lower the budget."
        )


def _describe(tokenizer: Any) -> list[Any]:
    """List all that decides a tokenizer's output. Its name does not: a folder can be edited in place."""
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
