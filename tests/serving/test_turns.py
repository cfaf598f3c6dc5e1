"""Conversations in real vLLM: each token is read once, and a hit gives a fresh run's tokens."""

import random

import pytest
from serving.harness import assert_same, attached_replies, engine, metric, needs_vllm, saved_model
from support import BUDGET, WINDOW, untrained_export

from kvpop.hf.tiny import tiny_tokenizer

pytestmark = needs_vllm
STREAMING = {"policy": "streaming", "budget": 128}


def words(draw, count):
    return [draw.randrange(3, 259) for _ in range(count)]


def ledger_of(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.ledger


def submit(llm, name, prompt, steps, **request):
    from vllm import SamplingParams

    options = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, logprobs=0, detokenize=False)
    (rendered,) = llm.llm_engine.renderer.render_cmpl([{"prompt_token_ids": prompt, **request}])
    llm.llm_engine.add_request(name, rendered, options)


def reply_of(output):
    reply = output.outputs[0]
    pairs = zip(reply.logprobs, reply.token_ids, strict=True)
    return list(reply.token_ids), [each[token].logprob for each, token in pairs]


def ask(llm, prompt, steps=6, **request):
    """Return the reply, and how many tokens came from a page."""
    submit(llm, "alone", prompt, steps, **request)
    outputs = []
    while llm.llm_engine.has_unfinished_requests():
        outputs += llm.llm_engine.step()
    return reply_of(outputs[-1]), outputs[-1].num_cached_tokens


@pytest.fixture
def asynchronous(monkeypatch):
    """vLLM turns asynchronous scheduling off on a CPU, where it gains nothing."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    configure = platform.check_and_update_config

    def leaving_it_on(config):
        configure(config)
        config.scheduler_config.async_scheduling = True

    monkeypatch.setattr(platform, "check_and_update_config", staticmethod(leaving_it_on))


@pytest.mark.parametrize(
    ("family", "is_async"),
    [("qwen3", False), ("qwen3", True), ("gemma4_text", False), ("granitemoehybrid", True)],
)
def test_random_turns_branches_and_cancellations_equal_attach(family, is_async, request, tmp_path):
    if is_async:
        request.getfixturevalue("asynchronous")
    model, folder = saved_model(family, tmp_path / "model")
    export = untrained_export(model, "mlstm", tmp_path / "scorers")
    settings = {"policy": str(export), "budget": BUDGET, "window": WINDOW}
    draw = random.Random(0)
    system = words(draw, 60)
    texts, prompts, replies, hits = [system], {}, {}, 0
    with engine(folder, settings, num_gpu_blocks_override=7) as llm:
        assert llm.llm_engine.vllm_config.scheduler_config.async_scheduling == is_async

        def step():
            nonlocal hits
            for output in llm.llm_engine.step():
                if output.finished and output.outputs[0].finish_reason != "abort":
                    replies[output.request_id] = reply_of(output)
                    texts.append(prompts[output.request_id] + replies[output.request_id][0])
                    hits += output.num_cached_tokens > len(system)

        for name in map(str, range(60)):
            earlier = draw.choice([system, *texts[-4:]])
            rewritten = draw.choice([0, 0, 0, 2]) if earlier is not system else 0
            prompts[name] = earlier[: len(earlier) - rewritten] + words(draw, draw.choice([1, 9, 40]))
            submit(llm, name, prompts[name], steps=4)
            for _ in range(draw.choice([0, 2, 7])):
                step()
            if draw.random() < 0.2:
                llm.llm_engine.abort_request([name])
        while llm.llm_engine.has_unfinished_requests():
            step()
        counts = ledger_of(llm).counts()
        assert (counts.in_use, counts.idle + counts.free) == (0, 6)
        assert metric(llm, "num_preemptions") == 0
    assert 40 < len(replies) < 60 and hits > 10
    assert_same(
        list(replies.values()), attached_replies(model, settings, [prompts[name] for name in replies], 4)
    )


def test_a_reply_that_stops_while_its_next_step_is_running_leaves_its_page(llama, asynchronous):
    from vllm import SamplingParams

    (model, folder), prompt = llama, words(random.Random(0), 150)
    ((reply, _),) = attached_replies(model, STREAMING, [prompt], 5)
    reply = reply[: reply.index(reply[-1]) + 1]
    with engine(folder, STREAMING) as llm:
        options = SamplingParams(temperature=0, max_tokens=50, stop_token_ids=reply[-1:], detokenize=False)
        llm.generate({"prompt_token_ids": prompt}, options, use_tqdm=False)
        later = [*prompt, *reply, 7, 8]
        served, cached = ask(llm, later)
    assert cached == len(prompt) + len(reply)
    assert_same([served], attached_replies(model, STREAMING, [later], 6))


def test_a_session_of_streamed_input_does_not_keep_the_step_that_it_takes_back(tmp_path, asynchronous):
    from vllm import SamplingParams

    (model, folder), prompt = saved_model("granitemoehybrid", tmp_path), words(random.Random(0), 150)
    ((first, _),) = attached_replies(model, STREAMING, [prompt], 1)
    with engine(folder, STREAMING) as llm:
        core = llm.llm_engine.engine_core

        def stream(tokens, **stop):
            (rendered,) = llm.llm_engine.renderer.render_cmpl([{"prompt_token_ids": list(tokens)}])
            options = SamplingParams(temperature=0, detokenize=False, **stop)
            tasks = llm.llm_engine.get_supported_tasks()
            request = llm.llm_engine.input_processor.process_inputs(
                "session", rendered, options, tasks, resumable=True
            )
            core.add_request(request)
            return [
                token
                for _ in range(12)
                for output in core.get_output().outputs
                for token in output.new_token_ids
            ]

        assert stream(prompt, max_tokens=9, stop_token_ids=first) == first
        second = stream([7, 8], max_tokens=5, ignore_eos=True)
    assert second == attached_replies(model, STREAMING, [[*prompt, 7, 8]], 5)[0][0]


@pytest.mark.parametrize("keeps_replies", [True, False])
def test_chats_read_their_system_message_once_and_each_turn_once(llama, keeps_replies):
    tokenizer, draw = tiny_tokenizer(), random.Random(0)

    def message(role, count):
        return (
            tokenizer.encode(f"<|im_start|>{role}\n") + words(draw, count) + tokenizer.encode("<|im_end|>\n")
        )

    system, opening = message("system", 300), tokenizer.encode("<|im_start|>assistant\n")
    chats = [list(system) for _ in range(4)]
    with engine(llama[1], STREAMING, num_gpu_blocks_override=13) as llm:
        for _ in range(4):
            for chat in chats:
                chat += message("user", 100) + opening
                (reply, _), _ = ask(llm, chat + ([] if keeps_replies else tokenizer.encode("<think>")))
                chat += reply if keeps_replies else reply[3:]
                chat += tokenizer.encode("<|im_end|>\n")
        counts = ledger_of(llm).counts()
    assert counts.new <= counts.read <= 1.02 * counts.new
    assert counts.read < len(system) + 16 * 140


def test_twelve_requests_with_hits_run_at_once_in_twelve_pages(llama):
    draw = random.Random(0)
    chats = [words(draw, 80) for _ in range(12)]
    with engine(llama[1], STREAMING, num_gpu_blocks_override=13) as llm:
        chats = [chat + ask(llm, chat)[0][0] + words(draw, 5) for chat in chats]
        for name, chat in enumerate(chats):
            submit(llm, str(name), chat, steps=30)
        steps = []
        while llm.llm_engine.has_unfinished_requests():
            steps.append(llm.llm_engine.step())
        assert metric(llm, "num_preemptions") == 0
    assert sum(len(outputs) == 12 for outputs in steps) > 25
    assert all(output.num_cached_tokens >= 80 for outputs in steps for output in outputs)


def test_no_hit_crosses_a_salt_or_a_protected_length(llama):
    (model, folder), draw = llama, random.Random(0)
    settings = {"policy": "streaming", "budget": 64, "window": 8, "protect_prompt": True}
    prompt = words(draw, 40)
    with engine(folder, settings) as llm:
        (reply, _), _ = ask(llm, prompt, steps=10, cache_salt="one")
        assert ask(llm, prompt, cache_salt="two")[1] == ask(llm, prompt)[1] == 0
        # All that the finished page holds is in this prompt, but it has protected only the first.
        later = [*prompt, *reply, 5]
        served, cached = ask(llm, later, steps=40, cache_salt="one")
    assert cached == len(prompt) - 1
    assert_same([served], attached_replies(model, settings, [later], 40))


def test_each_request_keeps_its_own_system_message_and_one_too_long_fails_alone(llama):
    from serving.harness import served_replies
    from vllm.exceptions import VLLMValidationError

    (model, folder), tokenizer = llama, tiny_tokenizer()
    settings = {"policy": "streaming", "budget": 96, "window": 16, "protect_prompt": "system"}

    def chat(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Well? " * 30}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    prompts = [chat("Be brief."), chat("Answer in French, and in rhyme, always."), chat("")]
    expected = attached_replies(model, settings, prompts, 20)
    assert expected != attached_replies(model, settings | {"protect_prompt": False}, prompts, 20)
    with engine(folder, settings) as llm:
        with pytest.raises(VLLMValidationError, match=r"room for 80 tokens.*this one has 115"):
            submit(llm, "long", chat("z" * 100), steps=1)
        for _ in range(2):
            assert_same(served_replies(llm, prompts, 20)[0], expected)
