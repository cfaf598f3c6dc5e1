import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from kvpop.eval.survival import prompt_survival, token_texts
from kvpop.hf.tiny import tiny_tokenizer


def test_prompt_survival_in_each_head_and_across_heads():
    ends = torch.tensor([[[6, 6, 5, 4, 6, 6], [6, 3, 6, 5, 6, 6]], [[6, 2, 3, 4, 6, 6], [6, 2, 3, 4, 6, 6]]])
    kept = prompt_survival(ends, 4)
    assert (kept.heads, kept.layers) == ([[0.5, 0.5], [0.25, 0.25]], [0.75, 0.25])
    assert (kept.per_head, kept.across_heads) == (0.375, 0.5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a é😀 .", ["a", " ", "", "é", "", "", "", "😀", " ", "."]), ("<|im_end|>\n", ["<|im_end|>", "\n"])],
)
def test_a_character_of_several_tokens_stays_whole(text, expected):
    tokenizer = tiny_tokenizer()
    assert token_texts(tokenizer, tokenizer(text)["input_ids"]) == expected


def test_a_leading_space_survives_sentencepiece():
    pieces = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    pieces.decoder = decoders.Metaspace()
    assert token_texts(PreTrainedTokenizerFast(tokenizer_object=pieces), [0, 1, 0]) == ["one", " two", " one"]
