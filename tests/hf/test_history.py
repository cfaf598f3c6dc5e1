"""Later turns whose history is not what the cache saw. Each must give what a fresh run on that history gives."""

import peft
import pytest
import torch
from support import assert_close, attach, greedy, tokens
from torch.nn.utils.rnn import pad_sequence

from kvpop import KvpopError
from kvpop.hf.tiny import tiny_model

PROMPT = 40
EDITS = {
    "retokenised": lambda text: torch.cat([text[:, :-9], tokens(1, seed=7), text[:, -7:]], 1),
    "thinking dropped": lambda text: torch.cat([text[:, :-12], text[:, -3:]], 1),
    "opening tag dropped too": lambda text: torch.cat([text[:, :-14], text[:, -3:]], 1),
    "reply dropped": lambda text: text[:, :-12],
}


def fresh(model, cache, history, **options):
    blank = cache.fork()
    blank.reset()
    return greedy(model, blank, history, **options)[1]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_reply_is_read_again_once_and_later_ones_from_a_snapshot(model, policy, edit):
    fed, history = [], tokens(PROMPT)
    with attach(model, policy) as cache:
        reply, _ = greedy(model, cache, history)
        plain = cache.nbytes
        for turn in range(1, 4):
            history = torch.cat([EDITS[edit](reply), tokens(30, turn)], 1)
            fed.clear()
            with model.get_input_embeddings().register_forward_pre_hook(
                lambda _, args: fed.append(args[0].shape[1])
            ):
                reply, logits = greedy(model, cache, history)
            assert_close(logits, fresh(model, cache, history))
            assert sum(fed[:-11]) == history.shape[1] if turn == 1 else sum(fed[:-11]) <= 16 + 12 + 30
            assert cache.nbytes == 2 * plain


@pytest.mark.parametrize("name", ["snapkv:interval=5", "random"])
def test_the_first_prompt_stays_the_protected_one(model, name):
    with attach(model, name, protect_prompt=True) as cache:
        first, _ = greedy(model, cache, tokens(20))
        history = torch.cat([EDITS["retokenised"](first), tokens(30, 1)], 1)
        _, logits = greedy(model, cache, history)
    with attach(model, name, protect_prompt=20) as cache:
        assert_close(logits, greedy(model, cache, history)[1])


def test_forks_answer_questions_about_one_document(model, policy):
    document = tokens(100)
    with attach(model, policy) as cache:
        cache.prefill(document)
        for seed in range(1, 4):
            question = torch.cat([document, tokens(9, seed)], 1)
            assert_close(greedy(model, cache.fork(), question)[1], fresh(model, cache, question))
        assert cache.get_seq_length() == 100


@pytest.mark.parametrize("repadded", [False, True])
def test_a_row_that_finished_early_goes_on_as_it_would_alone(model, policy, repadded):
    prompts = tokens(PROMPT, rows=2)
    with attach(model, policy) as cache:
        stop = int(greedy(model, cache.fork(), prompts)[0][0, PROMPT + 2])
        first = model.generate(prompts, max_new_tokens=30, eos_token_id=stop, **cache.as_argument())
        assert (first[0] == 0).sum() > 20
        history = torch.cat([first, tokens(5, 1, rows=2)], 1)
        rows = [row[row != 0] for row in history]
        history = pad_sequence(rows, batch_first=True, padding_side="left") if repadded else history
        _, logits = greedy(model, cache, history, attention_mask=(history != 0).long())
        for row, alone in zip(logits, rows, strict=True):
            assert_close(row, fresh(model, cache, alone[None])[0])


@pytest.mark.parametrize("seed", range(4))
def test_the_beam_that_won_goes_on_whenever_it_ended(model, seed):
    with attach(model, "random") as cache:
        ends = {"eos_token_id": list(range(2, 12)), "num_beams": 3, "max_new_tokens": 12}
        history = torch.cat([model.generate(tokens(30, seed), **ends, **cache.as_argument()), tokens(5)], 1)
        assert_close(greedy(model, cache, history)[1], fresh(model, cache, history))


def interrupted(module, at_call):
    calls = []

    def interrupt(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise KeyboardInterrupt

    return module.register_forward_hook(interrupt)


@pytest.mark.parametrize("where", ["lm_head", "model.layers.0"])
@pytest.mark.parametrize("at_call", [1, 2, 5])
@pytest.mark.parametrize("earlier", [0, 20])
def test_an_interrupted_generate_can_be_called_again(model, where, at_call, earlier):
    text, options = tokens(earlier + 24), {"prefill_chunk_size": 8, "steps": 30}
    with attach(model, "random", protect_prompt=True) as cache:
        if earlier:
            cache.prefill(text[:, :earlier])
        _, expected = greedy(model, cache.fork(), text, **options)
        with interrupted(model.get_submodule(where), at_call), pytest.raises(KeyboardInterrupt):
            greedy(model, cache, text, **options)
        assert_close(greedy(model, cache, text, **options)[1], expected)


@pytest.mark.parametrize("written", [1, 4])
def test_a_reply_that_was_cancelled_between_tokens_can_be_built_on(model, written, tmp_path):
    with attach(model, "streaming") as cache:
        blank = cache.fork()
        text, _ = greedy(model, cache.fork(), tokens(60))
        with interrupted(model.lm_head, written), pytest.raises(KeyboardInterrupt):
            greedy(model, cache, tokens(60))
        cache.save(tmp_path / "cache")
        assert_close(cache.fork().prefill(text[:, 59 + written :]), blank.prefill(text))


@pytest.mark.parametrize("where", ["lm_head", "model.layers.0"])
def test_a_later_prefill_that_stopped_half_way_is_not_built_on(model, where):
    with attach(model, "random") as cache:
        cache.prefill(tokens(20))
        with interrupted(model.get_submodule(where), 2), pytest.raises(KeyboardInterrupt):
            cache.prefill(tokens(24, 1), chunk_size=8)
        with pytest.raises(KvpopError, match=r"half-way.*cache.reset"):
            cache.prefill(tokens(24, 1))


def count_fed(model, fed):
    return model.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))


OTHER_TEXTS = {
    "first message edited": lambda first, output: torch.cat([tokens(3, 5), output[:, 3:], tokens(5, 6)], 1),
    "another prompt": lambda first, output: tokens(17, 7),
    "another batch": lambda first, output: tokens(21, 8, rows=3),
    "same prompt": lambda first, output: first,
    "same preamble": lambda first, output: torch.cat([first[:, :-4], tokens(14, 9)], 1),
    "longer prompt": lambda first, output: torch.cat([first, tokens(10, 10)], 1),
    "shorter prompt": lambda first, output: first[:, :-3],
}


@pytest.mark.parametrize("protect_prompt", [False, True])
@pytest.mark.parametrize("text", OTHER_TEXTS)
def test_any_other_text_gets_a_fresh_runs_result(model, text, protect_prompt):
    first = tokens(30)
    with attach(model, "random", 64, protect_prompt=protect_prompt) as cache:
        output, _ = greedy(model, cache, first)
        second = OTHER_TEXTS[text](first, output)
        assert_close(greedy(model, cache, second, 50)[1], fresh(model, cache, second, steps=50))


def test_prompts_with_one_preamble_are_each_protected_whole_also_from_a_snapshot(model):
    preamble = tokens(36)
    with attach(model, "recency", 64, protect_prompt=True) as cache:
        for seed, length in enumerate((3, 8, 8, 14, 5)):
            prompt = torch.cat([preamble, tokens(length, seed + 1)], 1)
            assert_close(greedy(model, cache, prompt, 40)[1], fresh(model, cache, prompt, steps=40))


@pytest.mark.parametrize("edit", ["thinking dropped", "opening tag dropped too"])
def test_a_chat_whose_template_rewrites_its_first_turn_keeps_protecting_that_prompt(model, edit):
    history = tokens(20)
    with attach(model, "recency", protect_prompt=True) as cache:
        for turn in range(3):
            reply, logits = greedy(model, cache, history)
            last_prompt = history
            history = torch.cat([EDITS[edit](reply), tokens(30, turn + 1)], 1)
    with attach(model, "recency", protect_prompt=20) as cache:
        assert_close(logits, greedy(model, cache, last_prompt)[1])


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "streaming"), ("llama", "tova"), ("qwen3_5_text", "random")]
)
def test_under_a_memory_a_turn_costs_no_more_as_the_chat_grows(family, name):
    model = tiny_model(family)
    history = tokens(PROMPT)
    costs = []
    with attach(model, name, None, memory=50_000, bits=16) as cache:
        for turn in range(5):
            fed = []
            with count_fed(model, fed):
                logits = greedy(model, cache, history, 3)[1]
            costs.append(sum(fed))
            assert cache.nbytes <= 50_000
            assert_close(logits, fresh(model, cache, history, steps=3))
            history = torch.cat([history, tokens(30, turn + 1)], 1)
    assert costs[2:] == [16 + 30 + 2] * 3


@pytest.mark.parametrize("order", ["embeddings twice", "tokens, then embeddings", "embeddings, then tokens"])
def test_embeddings_are_never_taken_for_another_text(model, order):
    def reply(cache, text, embedded):
        given = {"inputs_embeds": model.get_input_embeddings()(text)} if embedded else {"input_ids": text}
        options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
        return model.generate(
            **given, attention_mask=torch.ones_like(text), **options, **cache.as_argument()
        ).logits[0]

    with attach(model, "streaming") as cache:
        expected = reply(cache.fork(), tokens(40, 1), False)
        reply(cache, tokens(30), order.startswith("embeddings"))
        assert_close(reply(cache, tokens(40, 1), not order.endswith("tokens")), expected)


@pytest.mark.parametrize("where", ["lm_head", "model.layers.1", "model.norm"])
def test_a_call_that_raised_never_counts_twice(model, where):
    text = tokens(40)
    with attach(model, "streaming") as cache:
        expected = model(text, **cache.fork().as_argument()).logits
        with interrupted(model.get_submodule(where), 1), pytest.raises(KeyboardInterrupt):
            model(text, **cache.as_argument())
        assert_close(model(text, **cache.as_argument()).logits, expected)
        with interrupted(model.get_submodule(where), 1), pytest.raises(KeyboardInterrupt):
            model(text, **cache.as_argument())
        with pytest.raises(KvpopError, match="half-way"):
            model(text, **cache.as_argument())


@pytest.mark.parametrize("change", ["adapter off", "adapter added", "weights loaded"])
def test_keys_of_other_weights_are_not_built_on(model, change):
    adapter = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, adapter) if change == "adapter off" else None
    text = tokens(40)
    with attach(model, "streaming") as cache:
        cache.prefill(text[:, :30])
        if change == "adapter off":
            adapted.disable_adapter_layers()
        elif change == "adapter added":
            peft.get_peft_model(model, adapter)
        else:
            model.load_state_dict(tiny_model(seed=1).state_dict())
        with pytest.raises(KvpopError, match="adapter or weights have changed"):
            cache.fork().prefill(text[:, 30:])
        assert_close(greedy(model, cache, text)[1], fresh(model, cache, text))
