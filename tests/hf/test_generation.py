"""`generate()` in each of its modes."""

import pytest
import torch
from support import assert_close, attach, greedy, held, reference, tokens
from torch.nn.utils.rnn import pad_sequence
from transformers import CompileConfig, TextIteratorStreamer, pipeline

from kvpop import KvpopError
from kvpop.data import Prompt
from kvpop.hf.chat import Conversation
from kvpop.hf.completion import Completion, Sampling, complete, encode
from kvpop.hf.tiny import tiny_tokenizer


@pytest.mark.parametrize("chunking", [{}, {"prefill_chunk_size": 4}])
def test_a_second_turn_feeds_only_what_is_new(model, policy, chunking):
    fed = []
    with attach(model, policy, protect_prompt=True) as cache:
        first, first_logits = greedy(model, cache, tokens(18), 30, **chunking)
        with model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: fed.append(args[0].shape[1])
        ):
            second, logits = greedy(model, cache, torch.cat([first, tokens(10, seed=1)], 1), 5, **chunking)
    assert sum(fed[:-4]) == 11
    expected = reference(model, policy, second, protect_prompt=18)
    assert_close(first_logits, expected[:, 17:47])
    assert_close(logits, expected[:, 57:62])


@pytest.mark.parametrize("protect_prompt", [False, True])
def test_each_left_padded_row_equals_its_solo_run(model, policy, protect_prompt):
    prompts = [tokens(length, seed=length)[0] for length in (20, 90, 300)]
    batch = pad_sequence(prompts, batch_first=True, padding_side="left")
    with attach(model, policy, 312 if protect_prompt else 32, protect_prompt=protect_prompt) as cache:
        _, logits = greedy(model, cache, batch, 30, attention_mask=(batch != 0).long())
        together = held(cache)
        for row, prompt in enumerate(prompts):
            cache.reset()
            assert_close(greedy(model, cache, prompt[None], 30)[1][0], logits[row])
            assert [layer[0] for layer in held(cache)] == [layer[row] for layer in together]


def test_a_padded_batch_goes_on_to_a_padded_second_turn(model, policy):
    batch, turn = tokens(50, rows=2), tokens(9, seed=1, rows=2)
    batch[0, :30] = turn[1, :6] = 0
    mask = torch.cat([batch != 0, torch.ones(2, 12, dtype=torch.bool), turn != 0], 1)
    with attach(model, policy) as cache:
        first, _ = greedy(model, cache, batch, attention_mask=mask[:, :50].long())
        second, logits = greedy(model, cache, torch.cat([first, turn], 1), 1, attention_mask=mask.long())
    for row in range(2):
        assert_close(logits[row, 0], reference(model, policy, second[row, :-1][mask[row]][None])[0, -1])


def test_the_order_of_prompts_does_not_matter(model, policy):
    outputs = []
    with attach(model, policy) as cache:
        for seed in (1, 2, 2, 1):
            cache.reset()
            outputs.append(greedy(model, cache, tokens(40 + seed, seed))[1])
    assert torch.equal(outputs[0], outputs[3]) and torch.equal(outputs[1], outputs[2])


@pytest.mark.parametrize("prefilled", [0, 30])
def test_beams_score_as_the_reference_does(model, policy, prefilled):
    prompt = tokens(40)
    with attach(model, policy) as cache:
        if prefilled:
            cache.prefill(prompt[:, :prefilled])
        beams = model.generate(
            prompt,
            max_new_tokens=20,
            num_beams=3,
            num_return_sequences=3,
            length_penalty=0.0,
            eos_token_id=-1,
            return_dict_in_generate=True,
            output_scores=True,
            **cache.as_argument(),
        )
    for sequence, score in zip(beams.sequences, beams.sequences_scores, strict=True):
        log_probs = reference(model, policy, sequence[None])[0, 39:-1].log_softmax(-1)
        assert log_probs.gather(1, sequence[40:, None]).sum().item() == pytest.approx(score.item(), abs=1e-3)


def test_samples_match_the_reference_and_any_one_can_go_on(model, policy):
    torch.manual_seed(0)
    with attach(model, policy) as cache:
        samples, logits = greedy(model, cache, tokens(40), do_sample=True, num_return_sequences=3)
        more, more_logits = greedy(model, cache, torch.cat([samples[2:], tokens(5)], 1), 1)
    assert len({tuple(row) for row in samples.tolist()}) == 3
    for row in range(3):
        assert_close(logits[row], reference(model, policy, samples[row : row + 1])[0, 39:-1])
    assert_close(more_logits[0, 0], reference(model, policy, more)[0, -2])


@pytest.mark.parametrize("mode", ["assistant_model", "prompt_lookup_num_tokens"])
def test_assisted_decoding_is_refused_by_name(model, policy, mode):
    with attach(model, policy) as cache, pytest.raises(KvpopError, match=mode):
        greedy(model, cache, tokens(20), **{mode: model if mode == "assistant_model" else 3})


def test_a_call_that_would_lose_what_was_read_is_refused(model, policy):
    with attach(model, policy) as cache:
        first = tokens(52)
        cache.prefill(first)
        before = held(cache)
        with pytest.raises(KvpopError, match=r"do not go on.*cache.reset"):
            greedy(model, cache, tokens(9, 3))
        with pytest.raises(KvpopError, match=r"do not go on.*cache.reset"):
            greedy(model, cache, tokens(4, 3), attention_mask=torch.ones(1, 30, dtype=torch.long))
        with pytest.raises(KvpopError, match="already seen"):
            model(first, position_ids=torch.arange(52)[None], **cache.as_argument())
        with pytest.raises(KvpopError, match="holds 1 sequences and this call has 2"):
            model(tokens(3, rows=2), **cache.as_argument())
        assert held(cache) == before


@pytest.mark.parametrize("option", [{"guidance_scale": 2.0}, {"token_healing": True}], ids=min)
def test_an_option_that_runs_a_second_text_is_refused_by_name(model, option):
    model.generation_config.update(**option)
    with attach(model, "streaming") as cache, pytest.raises(KvpopError, match=min(option)):
        greedy(model, cache, tokens(20))


def test_right_padding_is_refused(model):
    with attach(model, "streaming") as cache, pytest.raises(KvpopError, match="Pad on the left"):
        greedy(model, cache, tokens(3), attention_mask=torch.tensor([[1, 1, 0]]))


def test_a_model_that_ships_with_its_cache_switched_off(model):
    with attach(model, "streaming") as cache:
        expected, _ = greedy(model, cache, tokens(40))
        model.generation_config.update(use_cache=False, cache_implementation="hybrid")
        cache.reset()
        assert torch.equal(greedy(model, cache, tokens(40))[0], expected)


def test_embeddings_in_place_of_tokens(model, policy):
    with attach(model, policy) as cache:
        expected, _ = greedy(model, cache, tokens(40))
        cache.reset()
        embeds = model.get_input_embeddings()(tokens(40))
        output = model.generate(
            inputs_embeds=embeds, max_new_tokens=12, min_new_tokens=12, **cache.as_argument()
        )
    assert torch.equal(output, expected[:, 40:])


def test_pipeline_and_streamer(model, policy):
    tokenizer, text = tiny_tokenizer(), "A prompt that is longer than the budget of this cache."
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    with attach(model, policy) as cache:
        expected, _ = greedy(model, cache, tokenizer(text, return_tensors="pt").input_ids, streamer=streamer)
        cache.reset()
        options = {"max_new_tokens": 12, "min_new_tokens": 12, "do_sample": False, "return_tensors": True}
        (reply,) = generator(text, **options, **cache.as_argument())
        assert cache.get_seq_length() == len(text) + 11
    assert reply["generated_token_ids"] == expected[0].tolist()
    assert "".join(streamer) == tokenizer.decode(expected[0, len(text) :])


@pytest.mark.filterwarnings("ignore")
def test_generate_compiles_its_decoding(model, trained):
    batch = tokens(40, rows=2)
    batch[0, :25] = 0
    config = CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    torch._dynamo.reset()
    with attach(model, trained["mlstm"]) as cache:
        _, expected = greedy(model, cache, batch, attention_mask=(batch != 0).long())
        cache.reset()
        with torch._dynamo.config.patch(error_on_recompile=True):
            options = {
                "attention_mask": (batch != 0).long(),
                "compile_config": config,
                "disable_compile": False,
            }
            assert_close(greedy(model, cache, batch, **options)[1], expected)


def test_a_sampled_row_does_not_depend_on_its_batch(model):
    tokenizer, sampling = tiny_tokenizer(), Sampling(20, temperature=1.0, top_p=0.9)
    prompts = [tokens(length)[0].tolist() for length in (10, 50, 50)]
    together = complete(model, tokenizer, prompts, sampling, [1, 2, 3])
    assert together == [
        complete(model, tokenizer, [p], sampling, [seed])[0] for seed, p in enumerate(prompts, 1)
    ]
    assert together[1] != together[2]


@pytest.mark.parametrize("truncated", [False, True])
def test_a_conversation_appends_what_the_template_would_write(truncated):
    tokenizer = tiny_tokenizer()
    conversation = Conversation(tokenizer, "Be brief.")
    conversation.ask("One?")
    reply = tokenizer("Yes." if truncated else "Yes.<|im_end|>").input_ids
    conversation.hear(Completion(reply, "Yes.", truncated))
    turns = zip(["system", "user", "assistant", "user"], ["Be brief.", "One?", "Yes.", "Two?"], strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    assert conversation.ask("Two?") == encode(tokenizer, Prompt("", messages, None))


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 4])
def test_on_a_card_generate_compiles_once_for_a_cache_its_forks_and_its_next_conversation(
    model, trained, bits
):
    model, prompt = model.cuda(), tokens(50, rows=2, device="cuda")
    torch._dynamo.reset()
    with attach(model, trained["mlp"], bits=bits) as cache:
        expected = greedy(model, cache, prompt, 40)[1]
        cache.reset()
        assert_close(greedy(model, cache, prompt, 40, disable_compile=False)[1], expected)
        assert hasattr(model, "_compiled_call")
        cache.reset()
        cache.prefill(prompt[:, :30])
        with torch.compiler.set_stance("fail_on_recompile"):
            for each in (cache.fork(), cache.fork(), cache):
                assert_close(greedy(model, each, prompt, 40, disable_compile=False)[1], expected)
