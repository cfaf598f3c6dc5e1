import pytest

from kvpop.data import load_corpus, render_chat


def chat(system, question="Which quay?"):
    turns = {"system": system, "user": question, "assistant": "The north one. " * 4}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


@pytest.mark.parametrize("record", [chat("Be brief. " * 50), chat("Hi") | {"tools": [{"name": "tide" * 99}]}])
def test_a_preamble_that_fills_the_piece_makes_room_for_the_turns(jsonl, tokenizer, record):
    (piece,) = load_corpus([jsonl([record])], tokenizer, length=160)
    text = tokenizer.decode(piece.tokens)
    assert len(piece.tokens) == 160
    assert text.startswith("<|im_start|>system\n")
    assert text.endswith(render_chat(tokenizer, record["messages"][1:]))
    assert tokenizer.decode(piece.tokens[piece.prompt_length :]).startswith("The north one.")


def test_a_long_system_prompt_is_whole_once_and_then_takes_a_quarter(jsonl, tokenizer):
    chats = [chat("#" * 100, f"{number} " * 99) for number in range(3)]
    pieces = load_corpus([jsonl(chats)], tokenizer, length=200)
    marks = len(tokenizer("<|im_start|>system\n<|im_end|>\n<|im_start|>user\n").input_ids)
    assert [tokenizer.decode(piece.tokens).count("#") for piece in pieces] == [100, 50 - marks, 50 - marks]


def test_chats_that_fit_keep_their_system_prompt(jsonl, tokenizer):
    record = chat("Be brief. " * 50)
    pieces = load_corpus([jsonl([record] * 2)], tokenizer, length=620)
    assert {tokenizer.decode(piece.tokens) for piece in pieces} == {
        render_chat(tokenizer, record["messages"])
    }
