import re
from random import Random

import torch

from kvpop.data import Document, load_corpus, with_facts
from kvpop.data.facts import make_fact
from kvpop.eval.tasks.probes import PROBES
from kvpop.hf.models import load_tokenizer


def test_facts_keep_the_length_and_the_prompt_and_follow_from_the_tokens():
    tokenizer = load_tokenizer("tiny:llama")
    filler = torch.tensor(tokenizer("~" * 380, add_special_tokens=False)["input_ids"])
    document = Document("", filler, 100)
    edited = with_facts(document, tokenizer, 1).tokens
    assert torch.equal(edited, with_facts(document, tokenizer, 1).tokens)
    assert len(edited) == len(filler) and torch.equal(edited[:100], filler[:100])
    statement, recall = (part.split() for part in re.split("~{8,}", tokenizer.decode(edited)) if part)
    assert len({*statement} & {*recall}) >= 2
    assert with_facts(document, tokenizer, 0) is document
    assert torch.equal(with_facts(document._replace(tokens=filler[:110]), tokenizer, 1).tokens, filler[:110])


def test_no_fact_is_worded_like_a_probe():
    tokenizer = load_tokenizer("tiny:llama")

    def runs(texts):
        words = [re.findall(r"[a-z']+", text.lower()) for text in texts]
        return {tuple(each[start : start + 3]) for each in words for start in range(len(each) - 2)}

    trained = runs(text for seed in range(3000) for text in make_fact(Random(seed), tokenizer, [50]))
    scripts = [script for probe in PROBES.values() for script in probe.sample(200)]
    probed = runs(text for each in scripts for text in (*each.statements, each.question, each.lead_in))
    assert len(trained) > 1000 < len(probed)
    assert trained & probed <= {("what", "is", "the"), ("what", "does", "the")}


def test_a_balanced_corpus_takes_from_each_source_in_turn(tmp_path):
    for name, size in (("a", 500), ("b", 100)):
        (tmp_path / f"{name}.txt").write_text(name * size)
    tokenizer = load_tokenizer("tiny:llama")
    corpus = load_corpus([tmp_path / "a.txt", tmp_path / "b.txt"], tokenizer, length=50, min_length=40)
    letters = "".join(tokenizer.decode(document.tokens[-1]) for document in corpus.shuffled(0).balanced())
    assert letters == "abab" + "a" * 8
