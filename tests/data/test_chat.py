import copy

import pytest

from kvpop.data import render_chat
from kvpop.errors import KvpopError

THOUGHT = "<think>\nHm.\n</think>\n\n"
STRIPS_REASONING = "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
# As in Qwen3: only the last turn keeps its reasoning, and it gets an empty block if it has none.
KEEPS_LAST_REASONING = (
    "{% for m in messages %}[{{ m.role }}]{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}<think>\n{{ parts[0].split('<think>')[-1].strip() if parts[1:] }}\n</think>\n\n"
    "{% endif %}{{ parts[-1].lstrip() }}{% endfor %}"
)
# As in Llama 3: a turn is either a call or text.
CALL_OR_TEXT = (
    "{% for t in tools or [] %}[has {{ t.name }}]{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{% if 'tool_calls' in m %}{% for c in m.tool_calls %}"
    "{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
# As in gpt-oss: reasoning has a channel, which is shown only where no reply follows.
CHANNELS = (
    "{% for m in messages %}{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | list %}"
    "{% if m.FIELD and not later and not add_generation_prompt %}[assistant|analysis]{{ m.FIELD }}[end]{% endif %}"
    "{% if m.tool_calls %}[assistant to={{ m.tool_calls[0].function.name }}]"
    "{% elif m.role == 'assistant' %}[assistant|final]{{ m.content }}"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}[end]{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Take turns') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)
CALL_AS_TEXT = '<tool_call>\n{"name": "find", "arguments": {"city": "Zürich"}}\n</tool_call>'


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(content=None, arguments='{"city": "Zürich"}'):
    return assistant(content, tool_calls=[{"id": "1", "function": {"name": "find", "arguments": arguments}}])


@pytest.mark.parametrize("add_generation_prompt", [False, True])
def test_a_plain_chat_is_the_templates_own(tokenizer, add_generation_prompt):
    messages = [user("Hi"), assistant(THOUGHT + "Yes")]
    expected = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=add_generation_prompt
    )
    assert render_chat(tokenizer, messages, add_generation_prompt=add_generation_prompt) == expected


def test_other_spellings_give_the_same_text(tokenizer):
    messages = [
        {"Role": "USER", "Content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]},
        assistant(None, tool_calls=None, reasoning_content=None),
    ]
    assert render_chat(tokenizer, messages) == render_chat(tokenizer, [user("Hi"), assistant("")])


@pytest.mark.parametrize("arguments", ['{"city":"Z\\u00fcrich"}', {"city": "Zürich"}])
def test_calls_reach_the_text_when_the_template_ignores_them(tokenizer, arguments):
    messages = [user("Go"), calling(arguments=arguments), {"role": "tool", "content": "42"}]
    untouched = copy.deepcopy(messages)
    text = render_chat(tokenizer, messages)
    assert f"assistant\n{CALL_AS_TEXT}<|im_end|>\n<|im_start|>tool\n42" in text
    assert messages == untouched


def test_malformed_arguments_stay_as_written(tokenizer):
    assert '"arguments": "{city"' in render_chat(tokenizer, [user("Go"), calling(arguments="{city")])


def test_a_template_with_its_own_form_for_calls_is_used(tokenizer):
    tokenizer.chat_template = CALL_OR_TEXT
    text = render_chat(tokenizer, [user("Go"), calling()], tools=[{"name": "find"}])
    assert text == '[has find][user]Go[assistant]find({"city": "Zürich"})'


def test_text_beside_a_call_is_kept(tokenizer):
    tokenizer.chat_template = CALL_OR_TEXT
    text = render_chat(tokenizer, [user("Go"), calling(THOUGHT + "Wait.")])
    assert text == f"[user]Go[assistant]{THOUGHT}Wait.\n{CALL_AS_TEXT}"


def test_results_reach_the_text_when_the_template_skips_them(tokenizer):
    tokenizer.chat_template = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    text = render_chat(tokenizer, [user("Go"), {"role": "tool", "content": "42"}])
    assert text == "Go<tool_response>\n42\n</tool_response>"


def test_a_template_that_refuses_calls_and_results_gets_them_as_text(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'tool' or m.tool_calls %}{{ raise_exception('No') }}"
        "{% endif %}{{ m.content }}{% endfor %}"
    )
    text = render_chat(tokenizer, [user("Go"), calling(), {"role": "tool", "content": "42"}])
    assert text == f"Go{CALL_AS_TEXT}<tool_response>\n42\n</tool_response>"


def test_tools_reach_the_text_when_the_template_ignores_them(tokenizer):
    text = render_chat(tokenizer, [user("Go")], tools=[{"name": "find"}])
    assert 'user\n<tools>\n{"name": "find"}\n</tools>\n\nGo' in text


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('No system') }}"])
def test_a_system_message_reaches_the_text_when_the_template_has_no_place_for_it(tokenizer, on_system):
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{{% if m.role == 'system' %}}{on_system}{{% else %}}[{{{{ m.content }}}}]"
        "{% endif %}{% endfor %}"
    )
    assert (
        render_chat(tokenizer, [{"role": "system", "content": "Be brief."}, user("Go")])
        == "[Be brief.\n\nGo]"
    )


@pytest.mark.parametrize("template", [STRIPS_REASONING, KEEPS_LAST_REASONING])
@pytest.mark.parametrize(
    "reply",
    [
        assistant(THOUGHT + "Yes"),
        assistant("Yes", reasoning_content="Hm."),
        assistant("Yes", thinking="Hm."),
        assistant(THOUGHT + "Yes", reasoning_content="Hm."),
    ],
)
def test_reasoning_appears_once_in_every_turn(tokenizer, template, reply):
    tokenizer.chat_template = template
    assert render_chat(tokenizer, [user("Hi"), reply] * 2) == f"[user]Hi[assistant]{THOUGHT}Yes" * 2


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate")],
)
def test_unusable_templates(tokenizer, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(KvpopError, match=cause):
        render_chat(tokenizer, [user("Hi")])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "is empty"),
        ("Hi", "list of objects"),
        ([{"who": "human", "value": "Hi"}], "Message 1: `role`.*who"),
        ([user("Hi"), {"role": "judge", "content": "Yes"}], "Message 2: `role`.*judge"),
        ([user(None)], "no `content`"),
        ([{"role": "user"}], "no `content`"),
        ([{"role": "user", "value": "Hi"}], "no `content`"),
        ([user([{"type": "image_url"}])], "image_url"),
        ([user("\ud83d")], "half of a Unicode character"),
        ([assistant("", tool_calls=[{"function": {}}])], "no name"),
    ],
)
def test_bad_messages(tokenizer, messages, cause):
    with pytest.raises(KvpopError, match=cause):
        render_chat(tokenizer, messages)


@pytest.mark.parametrize("field", ["thinking", "reasoning_content", "reasoning"])
@pytest.mark.parametrize(
    "reply",
    [
        assistant(THOUGHT + "Yes"),
        assistant("Yes", reasoning_content="Hm."),
        assistant("Yes", thinking="Hm."),
        assistant([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}]),
    ],
)
@pytest.mark.parametrize("add_generation_prompt", [False, True])
def test_reasoning_takes_the_templates_channel_in_every_turn(tokenizer, field, reply, add_generation_prompt):
    tokenizer.chat_template = CHANNELS.replace("FIELD", field)
    text = render_chat(tokenizer, [user("Hi"), reply] * 2, add_generation_prompt=add_generation_prompt)
    assert text == "[user]Hi[end][assistant|analysis]Hm.[end][assistant|final]Yes[end]" * 2


def test_reasoning_before_a_call_takes_the_channel(tokenizer):
    tokenizer.chat_template = CHANNELS.replace("FIELD", "thinking")
    messages = [user("Go"), calling(THOUGHT), {"role": "tool", "content": "42"}, assistant("Yes")]
    assert render_chat(tokenizer, messages) == (
        "[user]Go[end][assistant|analysis]Hm.[end][assistant to=find][end][tool]42[end][assistant|final]Yes[end]"
    )


@pytest.mark.parametrize("field", ["", "{{ m.thinking if 'tool_calls' not in m }}"])
def test_reasoning_is_kept_beside_a_call_that_has_no_place_for_it(tokenizer, field):
    tokenizer.chat_template = CALL_OR_TEXT.replace("[{{ m.role }}]", "[{{ m.role }}]" + field)
    text = render_chat(tokenizer, [user("Go"), calling() | {"thinking": "Hm."}])
    assert text == f"[user]Go[assistant]{THOUGHT}\n{CALL_AS_TEXT}"


def test_neighbours_share_a_turn_where_roles_must_alternate(tokenizer):
    tokenizer.chat_template = ALTERNATING
    results = [{"role": "tool", "content": content} for content in "12"]
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Go"),
        assistant("Wait."),
        calling(),
        *results,
    ]
    assert render_chat(tokenizer, [*messages, user("So?"), assistant("Yes")]) == (
        f"[user]Be brief.\n\nGo[assistant]Wait.\n{CALL_AS_TEXT}"
        "[user]<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\nSo?[assistant]Yes"
    )
