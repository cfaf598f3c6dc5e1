from random import Random

import torch

from kvpop.data import Document, load_corpus, with_facts
from kvpop.data.facts import make_fact
from kvpop.eval.tasks.probes import PROBES
from kvpop.hf.models import load_tokenizer


def test_facts_keep_the_length_and_the_prompt_and_follow_from_the_tokens():
    tokenizer = load_tokenizer("tiny:llama")
    filler = torch.tensor(tokenizer("~" * 499, add_special_tokens=False)["input_ids"])
    document = Document("", filler, 100)
    edited = with_facts(document, tokenizer, 1).tokens
    assert torch.equal(edited, with_facts(document, tokenizer, 1).tokens)
    assert len(edited) == len(filler) and torch.equal(edited[:100], filler[:100])
    statement, recall = (part.split() for part in tokenizer.decode(edited).split("~") if part)
    assert len({*statement} & {*recall}) >= 2
    assert with_facts(document, tokenizer, 0) is document
    assert torch.equal(with_facts(document._replace(tokens=filler[:110]), tokenizer, 1).tokens, filler[:110])


def test_no_fact_is_worded_like_a_probe():
    text = " ".join(" ".join(make_fact(Random(seed))) for seed in range(2000)).lower()
    assert not any(" ".join(wording.lead_in.split()[-3:-1]) in text for wording in PROBES.values())
    assert "passcode" not in text and "secret" not in text


def test_a_balanced_corpus_takes_from_each_source_in_turn(tmp_path):
    for name, size in (("a", 500), ("b", 100)):
        (tmp_path / f"{name}.txt").write_text(name * size)
    tokenizer = load_tokenizer("tiny:llama")
    corpus = load_corpus([tmp_path / "a.txt", tmp_path / "b.txt"], tokenizer, length=50, min_length=40)
    letters = "".join(tokenizer.decode(document.tokens[-1]) for document in corpus.shuffled(0).balanced())
    assert letters == "abab" + "a" * 8
