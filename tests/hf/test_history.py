"""Later turns whose history is not what the cache saw. Each must give what a fresh run on that history gives."""

import pytest
import torch
from support import assert_close, attach, greedy, tokens
from torch.nn.utils.rnn import pad_sequence

from kvpop import KvpopError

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
