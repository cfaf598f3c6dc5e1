import pickle

import pytest

from kvpop.data import load_corpus
from kvpop.errors import KvpopError

TEXTS = [{"id": f"text{number}", "text": f"{number:03}" * 30} for number in range(10)]


def chat(question, sample):
    turns = [{"role": "user", "content": f"Q{question}"}, {"role": "assistant", "content": f"A{sample}"}]
    return {"id": f"chat{question}#{sample}", "messages": turns}


def ids(corpus):
    return [document.id for document in corpus]


@pytest.fixture
def corpus(jsonl, tokenizer):
    chats = [chat(question, sample) for sample in range(3) for question in range(10)]
    return load_corpus([jsonl(TEXTS + chats)], tokenizer, length=30)


def test_selections(corpus):
    shuffled = corpus.shuffled(1)
    assert ids(shuffled) == ids(corpus.shuffled(1)) != ids(corpus.shuffled(2))
    assert sorted(ids(shuffled)) == sorted(ids(corpus))
    assert ids(shuffled.take(5)) == ids(shuffled)[:5]
    assert shuffled.lengths.tolist() == [len(document.tokens) for document in shuffled]
    assert ids(pickle.loads(pickle.dumps(shuffled))) == ids(shuffled)
    assert corpus.take(999).fingerprint == corpus.fingerprint
    assert len({corpus.fingerprint, shuffled.fingerprint, corpus.take(5).fingerprint}) == 3


@pytest.mark.parametrize(("fraction", "held_out"), [(0.001, 3), (0.25, 15), (0.999, 57)])
def test_split_keeps_documents_and_questions_together(corpus, fraction, held_out):
    train, validation = corpus.split(fraction, seed=0)
    assert len(validation) == held_out
    assert sorted(ids(train) + ids(validation)) == sorted(ids(corpus))
    origins = [{name.split("#")[0] for name in ids(side)} for side in (train, validation)]
    assert not origins[0] & origins[1]


def test_fingerprint_and_split_do_not_depend_on_the_file_name(jsonl, tokenizer):
    records = [{"text": record["text"]} for record in TEXTS]
    a, b = (load_corpus([jsonl(records, name)], tokenizer, length=30) for name in ("a.jsonl", "x/b.jsonl"))
    assert a.fingerprint == b.fingerprint
    assert a.split(0.3, 1)[1].fingerprint == b.split(0.3, 1)[1].fingerprint != b.split(0.3, 2)[1].fingerprint


def test_impossible_splits(corpus):
    with pytest.raises(KvpopError, match="single document"):
        corpus.take(3).split(0.5, seed=0)
    with pytest.raises(KvpopError, match="between 0 and 1"):
        corpus.split(10, seed=0)
