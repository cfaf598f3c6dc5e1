import pytest

from kvpop.data import read_prompts
from kvpop.errors import KvpopError

ASKED = {"role": "user", "content": "Tide?"}
SAID = {"role": "assistant", "content": "High."}
WITH_CONTEXT = {"role": "user", "content": "Tide?\n\nNew moon."}


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [ASKED, SAID]}, [ASKED]),
        ({"messages": [ASKED, SAID] * 2}, [ASKED, SAID, ASKED]),
        ({"conversations": [ASKED, SAID], "text": "Tide? High."}, [ASKED]),
        ({"instruction": "Tide?", "output": "High.", "text": "Tide? High."}, [ASKED]),
        ({"prompt": "Tide?", "context": "New moon."}, [WITH_CONTEXT]),
        ({"prompt": [ASKED], "input": ["New moon."]}, [WITH_CONTEXT]),
        ({"messages": [ASKED, SAID], "context": "New moon."}, [WITH_CONTEXT]),
        ({"prompt": "Tide?\n\nNew moon.", "input": "New moon."}, [WITH_CONTEXT]),
    ],
)
def test_a_prompt_has_its_context_and_not_its_reply(jsonl, record, messages):
    assert read_prompts(jsonl([record]))[0].messages == messages


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [SAID]}, "only an assistant's"),
        ({"messages": [{"role": "user", "content": None}]}, "no `content`"),
        ({"text": "Tide?", "context": "New moon."}, "no place for its record's `context`"),
    ],
)
def test_a_prompt_that_would_lose_its_question_is_refused(jsonl, record, cause):
    with pytest.raises(KvpopError, match=f"line 1: .*{cause}"):
        read_prompts(jsonl([record]))
