"""What a model's generation config does to `complete`, and what it must not."""

import pytest
from transformers import GenerationConfig

from kvpop import attach
from kvpop.errors import KvpopError
from kvpop.hf.chat import Conversation
from kvpop.hf.completion import Completion, Sampling, complete
from kvpop.hf.tiny import tiny_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
PROMPTS = [TOKENIZER(text).input_ids for text in ("The tide came in over the flats.", "Gulls")]


def replies(model, cache=None, prompts=PROMPTS):
    return complete(model, TOKENIZER, prompts, Sampling(8, temperature=0), range(len(prompts)), cache)


@pytest.mark.parametrize(
    "settings",
    [
        {"return_dict_in_generate": True, "output_attentions": True, "output_hidden_states": True},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 2},
        {"eos_token_id": []},
        {"max_time": 1e-9},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"prompt_lookup_num_tokens": 3},
        {"guidance_scale": 3.0},
        {"token_healing": True},
        {"forced_eos_token_id": 2},
        {"cache_implementation": "static"},
    ],
    ids=min,
)
def test_settings_of_another_search_or_output_change_nothing(settings):
    model = tiny_model()
    expected = replies(model)
    vars(model.generation_config).update(settings)
    assert replies(model) == expected
    with attach(model, "streaming", 64) as cache:
        assert replies(model, cache) == expected
    assert vars(model.generation_config).items() >= settings.items()


def test_a_stop_string_ends_only_its_own_row():
    model = tiny_model()
    printable = TOKENIZER("abcdefghijklmnopqrstuvwxyz").input_ids
    model.generation_config.suppress_tokens = sorted(set(range(len(TOKENIZER))) - set(printable))
    first, second = replies(model)
    stop = first.text[:2]
    assert stop not in second.text
    model.generation_config.stop_strings = [stop]
    assert replies(model) == [Completion(first.tokens[:2], stop, False), second]


def test_a_penalty_does_not_count_padding():
    model = tiny_model()
    model.generation_config.eos_token_id = replies(model)[1].tokens[0]
    model.generation_config.repetition_penalty = 9.0
    assert replies(model)[1:] == replies(model, prompts=PROMPTS[1:])


@pytest.mark.parametrize(
    ("given", "count", "temperature"), [({}, 1, None), ({}, 2, 1.0), ({"top_p": 0.9}, 1, 1.0)]
)
def test_a_model_that_does_not_sample_does_when_asked(given, count, temperature):
    assert Sampling(8, **given).for_samples(count, GenerationConfig()).temperature == temperature


def test_samples_that_the_models_own_settings_make_equal_are_refused():
    with pytest.raises(KvpopError, match="top_k 1, all 4 samples would be the same"):
        Sampling(8).for_samples(4, GenerationConfig(do_sample=True, top_k=1))


def test_a_conversation_closes_a_reply_as_the_template_does():
    conversation = Conversation(TOKENIZER)
    conversation.ask("One?")
    conversation.hear(Completion([*TOKENIZER("Yes.").input_ids, TOKENIZER.pad_token_id], "Yes.", False))
    assert "Yes.<|im_end|>\n<|im_start|>user" in TOKENIZER.decode(conversation.ask("Two?"))
