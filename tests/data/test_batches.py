import numpy as np
import pytest
import torch

from kvpop.data import Batches, Document, Span, collate, load_corpus
from kvpop.data.batches import pack
from kvpop.errors import KvpopError

LENGTH = 16


@pytest.fixture
def corpus(jsonl, tokenizer):
    return load_corpus([jsonl([{"text": "a" * size} for size in range(2, 15)])], tokenizer, length=LENGTH)


def sizes_by_row(*batches):
    """The corpus has one document of each size, so a size names a document."""
    return [
        [span.stop - span.start for span in batch.spans if span.row == row]
        for batch in batches
        for row in range(len(batch.input_ids))
    ]


def test_collate():
    a, b = Document("a", torch.tensor([5, 6, 7]), 1), Document("b", torch.tensor([8, 9]), None)
    batch = collate([[b, a], [b]])
    assert batch.input_ids.tolist() == [[8, 9, 5, 6, 7], [8, 9, 0, 0, 0]]
    assert batch.position_ids.tolist() == [[0, 1, 0, 1, 2], [0, 1, 0, 0, 0]]
    assert batch.spans == [Span(0, 0, 2, None), Span(0, 2, 5, 1), Span(1, 0, 2, None)]


@pytest.mark.parametrize(("packing", "rows"), [(False, 13), (True, 7)])
def test_each_epoch_holds_each_document_once_in_a_new_order(corpus, packing, rows):
    batches = Batches(corpus, batch_size=rows, length=LENGTH, packing=packing, seed=0)
    assert batches.rows == rows
    first, second = sizes_by_row(batches.get(0)), sizes_by_row(batches.get(1))
    assert first != second
    assert sorted(first) == sorted(second)
    assert sorted(size for row in first for size in row) == list(range(2, 15))


@pytest.mark.parametrize("packing", [False, True])
def test_two_ranks_see_what_one_sees_in_any_order_of_calls(corpus, packing):
    single, double, reseeded = (
        Batches(corpus, batch_size=size, length=LENGTH, packing=packing, seed=seed)
        for size, seed in [(1, 3), (2, 3), (2, 4)]
    )
    expected = [sizes_by_row(double.get(index)) for index in range(20)]
    for index in reversed(range(20)):
        assert sizes_by_row(single.get(index, 0, 2), single.get(index, 1, 2)) == expected[index]
    assert [sizes_by_row(reseeded.get(index)) for index in range(20)] != expected


def test_packing_is_complete_and_tight():
    lengths = np.random.default_rng(0).integers(1, 1025, 20_000)
    rows = pack(lengths, 1024)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert max(lengths[row].sum() for row in rows) <= 1024
    assert lengths.sum() > 0.98 * 1024 * len(rows)


def test_bad_settings(corpus):
    settings = {"batch_size": 1, "length": LENGTH, "packing": True, "seed": 0}
    with pytest.raises(KvpopError, match="batch size"):
        Batches(corpus, **{**settings, "batch_size": 0})
    with pytest.raises(KvpopError, match="does not fit"):
        Batches(corpus, **{**settings, "length": 8})
    with pytest.raises(KvpopError, match="no documents"):
        Batches(corpus.take(0), **settings)
    with pytest.raises(KvpopError, match="rank 2 of 2"):
        Batches(corpus, **settings).get(0, 2, 2)
