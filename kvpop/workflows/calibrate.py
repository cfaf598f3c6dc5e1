"""Measuring a model's queries, for the `triattention` baseline."""

from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from kvpop.data import load_corpus
from kvpop.eval.query_statistics import measure_queries
from kvpop.eval.settings import Precision
from kvpop.files import check_writable
from kvpop.hf.source import ModelSource
from kvpop.randomness import own_random_numbers
from kvpop.workflows.models import open_model


@own_random_numbers()
def calibrate(
    *,
    model: str,
    data: Sequence[str],
    output: str,
    length: int = 1024,
    limit: int = 16,
    device: str = "auto",
    dtype: Precision = "auto",
) -> str:
    """Measure a model's queries on some text, for the triattention baseline.

    Args:
        model: A Hub id or a folder.
        data: JSON, CSV, Parquet or text files, folders, hf:NAME or builtin:NAME.
        output: The safetensors file to write.
        length: Tokens of each document, at most.
        limit: How many documents to use, from the start.
        device: cpu, cuda or cuda:N.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU.
    """
    check_writable(Path(output), inputs=data, loaded=[model])
    source = ModelSource(model)
    corpus = load_corpus(data, source.tokenizer, length=length, limit=limit)
    source.check_length(max(len(document.tokens) for document in corpus))
    network = open_model(model, device, dtype)
    documents = tqdm((document.tokens for document in corpus), "Calibrating", len(corpus), unit="document")
    measure_queries(network, documents).save(Path(output))
    return output
