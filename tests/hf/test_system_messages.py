"""`protect_prompt="system"`, and the marks by which a chat's parts are found."""

import pytest
import torch
from support import attach, held

from kvpop import KvpopError
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.tiny import tiny_model, tiny_tokenizer

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
_TURN = "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
_REPLY = "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
_EACH = "{% for m in messages %}" + _TURN + "{% endfor %}"
_NAMES = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
_IN_QUESTION = (
    "{% for m in messages if m.role != 'system' %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if WHERE %}" + _NAMES + "{{ messages[0].content if messages[0].role == 'system' }}{% endif %}"
    "{{ ' ' + m.content + '<|im_end|>\n' }}{% endfor %}" + _REPLY
)
TEMPLATES = {
    "tools first": _NAMES + _EACH + _REPLY,
    "a default system message": "{% if messages[0].role != 'system' %}<|im_start|>system\nHi<|im_end|>\n{% endif %}"
    + _NAMES
    + _EACH
    + _REPLY,
    "inside the first question": _IN_QUESTION.replace("WHERE", "loop.first"),
}


def chat(system, *turns):
    roles = ["user", "assistant"] * len(turns)
    return [
        {"role": "system", "content": system},
        *({"role": r, "content": t} for r, t in zip(roles, turns, strict=False)),
    ]


def encoded(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def with_template(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_marks_find_the_instructions_and_what_a_later_turn_repeats(name):
    tokenizer = with_template(TEMPLATES[name])
    marks = ChatMarks.of(tokenizer)
    first = encoded(tokenizer, chat("Be brief.", "One?"), tools=TOOLS)
    later = encoded(tokenizer, chat("Be brief.", "One?", "Yes.", "Two?"), tools=TOOLS)
    instructions = tokenizer.decode(later[: marks.system_length(later)])
    assert "Be brief." in instructions and "look_up" in instructions and "Yes." not in instructions
    assert ("One?" in instructions) == (name == "inside the first question")
    assert marks.system_length(first) == marks.system_length(later)
    repeated = first[: marks.reply_start(first)]
    assert later[: len(repeated)] == repeated and tokenizer.decode(repeated).endswith("assistant")
    assert marks.system_length(tokenizer.encode("Plain text.")) == 0


def test_a_first_question_is_protected_for_its_tools_only_if_it_has_any():
    tools = "{% if tools and loop.index == 2 %}Given these functions: " + _NAMES + "{% endif %}"
    turn = "{{ '<|im_start|>' + m.role + '\n' }}" + tools + "{{ m.content + '<|im_end|>\n' }}"
    tokenizer = with_template("{% for m in messages %}" + turn + "{% endfor %}" + _REPLY)
    marks = ChatMarks.of(tokenizer)
    for given in (None, TOOLS):
        tokens = encoded(tokenizer, chat("Be brief.", "One?"), tools=given)
        instructions = tokenizer.decode(tokens[: marks.system_length(tokens)])
        assert "Be brief." in instructions
        assert ("look_up" in instructions) == ("One?" in instructions) == bool(given)


@pytest.mark.parametrize("template", [None, _IN_QUESTION.replace("WHERE", "loop.last")])
def test_a_template_that_does_not_put_them_first_is_refused(template):
    refused = pytest.raises(KvpopError, match="count of leading tokens")
    with (
        refused,
        attach(tiny_model(), "streaming", protect_prompt="system", tokenizer=with_template(template)),
    ):
        pass


def test_each_row_keeps_its_own_system_message_through_later_turns(tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    tokenizer.padding_side = "left"
    chats = [chat("Be brief.", "x" * 90), chat("Answer in French, always.", "y" * 70)]
    lengths = [len(encoded(tokenizer, each[:1])) - len("assistant\n") + len("user") for each in chats]
    with attach(model, "streaming", 64, protect_prompt="system") as cache:
        for _ in range(2):
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            model.generate(**inputs, max_new_tokens=3, do_sample=False, **cache.as_argument())
            for row, length in zip(held(cache)[0], lengths, strict=True):
                assert row[0][:length] == list(range(length)) and row[0][length] > length
            chats = [[*each, *chat("", "", "Ok", "And?")[2:]] for each in chats]
        cache.save(tmp_path / "cache")
        before = held(cache)
    with attach(model, "streaming", 64, protect_prompt=None) as cache:
        cache.load(tmp_path / "cache")
        assert held(cache) == before


def test_a_system_message_that_is_read_alone_is_kept():
    tokenizer = tiny_tokenizer()
    system = tokenizer.apply_chat_template(chat("Be brief."), return_dict=False)
    with attach(tiny_model(), "streaming", 64, protect_prompt="system") as cache:
        cache.prefill(torch.tensor([system]))
        cache.prefill(torch.tensor([[9] * 100]))
        assert held(cache)[0][0][0][: len(system)] == list(range(len(system)))


def test_one_that_does_not_fit_is_refused_with_both_numbers():
    prompt = torch.tensor([encoded(tiny_tokenizer(), chat("z" * 50, "Hi"))])
    with (
        attach(tiny_model(), "streaming", 64, protect_prompt="system") as cache,
        pytest.raises(KvpopError, match="system message of 65 tokens does not fit a budget of 64"),
    ):
        cache.prefill(prompt)
