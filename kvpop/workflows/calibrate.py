"""Measuring a model's queries, for the `triattention` baseline."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from kvpop.data import load_corpus
from kvpop.eval.query_statistics import measure_queries
from kvpop.files import check_writable
from kvpop.hf.models import load_tokenizer
from kvpop.workflows.models import open_model


def calibrate(
    *, model: str, data: Sequence[str], output: str, length: int = 1024, limit: int = 16, device: str = "auto"
) -> str:
    """Measure a model's queries on some text, for the triattention baseline.

    Args:
        model: A Hub id or a folder.
        data: JSON Lines, Parquet or text files, folders, hf:NAME or builtin:NAME.
        output: The safetensors file to write.
        length: Tokens of each document, at most.
        limit: Use the first this many documents.
        device: cpu, cuda or cuda:N.
    """
    check_writable(Path(output), inputs=data)
    corpus = load_corpus(data, load_tokenizer(model), length=length, limit=limit)
    # In bf16 the rotary tables are too coarse for the rotation to be undone.
    network = open_model(model, device, "float32")
    documents = tqdm((document.tokens for document in corpus), "Calibrating", len(corpus), unit="document")
    measure_queries(network, documents).save(Path(output))
    return output
