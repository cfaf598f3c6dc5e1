"""Small engines, and what `kvpop.attach` says that they must generate."""

from importlib.util import find_spec

import pytest
import torch
from families import for_vllm

import kvpop
from kvpop.hf.tiny import tiny_model, tiny_tokenizer
from kvpop.loading import open_policy
from kvpop.serving.offline import running_vllm
from kvpop.serving.settings import ServerConfig

needs_vllm = pytest.mark.skipif(find_spec("vllm") is None, reason="needs vLLM: make test-vllm")
SMALL = {
    "dtype": "float32",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 2**25,
    "max_model_len": 1024,
    "max_num_batched_tokens": 100,
    "max_num_seqs": 32,
    "disable_log_stats": False,
}
UNEVEN = [[1, 4], [3, 2]]


def saved_model(family, folder, **overrides):
    model = tiny_model(family, **for_vllm(family) | overrides)
    if model.config.tie_word_embeddings:
        # Otherwise a Gemma repeats its last token, whatever it attends to.
        model.get_input_embeddings().weight.data *= 0.3
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model, str(folder)


def engine(folder, settings, **arguments):
    return running_vllm(folder, settings and ServerConfig(**settings), SMALL | arguments)


@torch.no_grad()
def attached_replies(model, settings, prompts, steps):
    """Greedy tokens and their log-probabilities, each prompt on its own."""
    options, replies = {name: value for name, value in settings.items() if name != "policy"}, []
    with kvpop.attach(model, open_policy(settings["policy"]), **options) as cache:
        for prompt in prompts:
            cache.reset()
            best = [cache.prefill(torch.tensor([prompt], device=model.device)).log_softmax(-1).max(-1)]
            for _ in range(steps - 1):
                best.append(cache.prefill(best[-1].indices[None]).log_softmax(-1).max(-1))
            replies.append(([int(each.indices) for each in best], [float(each.values) for each in best]))
    return replies


@torch.no_grad()
def attached_scores(model, settings, prompts, replies):
    """Log-probabilities `[prompts, steps, vocabulary]` along given replies, so that one near tie spoils no others."""
    options = {name: value for name, value in settings.items() if name != "policy"}
    scores = []
    with kvpop.attach(model, open_policy(settings["policy"]), **options) as cache:
        for prompt, (reply, _) in zip(prompts, replies, strict=True):
            cache.reset()
            calls = [prompt, *([token] for token in reply[:-1])]
            scores.append(torch.cat([cache.prefill(torch.tensor([new])) for new in calls]).log_softmax(-1))
    return torch.stack(scores)


def gaps(replies, scores):
    """For each served token, how far its log-probability is from that in `scores`."""
    tokens, served = (torch.tensor(each) for each in zip(*replies, strict=True))
    return (scores.gather(2, tokens[..., None])[..., 0] - served).abs()


def served_replies(llm, prompts, steps, preempt_at=()):
    """The same from vLLM, all at once; and how many tokens it took from its prefix cache."""
    from vllm import SamplingParams

    engine, outputs, step = llm.llm_engine, {}, 0
    for index, prompt in enumerate(engine.renderer.render_cmpl([{"prompt_token_ids": p} for p in prompts])):
        options = SamplingParams(
            temperature=0, max_tokens=steps, ignore_eos=True, logprobs=0, detokenize=False
        )
        engine.add_request(str(index), prompt, options)
    while engine.has_unfinished_requests():
        outputs |= {int(output.request_id): output for output in engine.step()}
        if (step := step + 1) in preempt_at:
            assert llm.reset_prefix_cache(reset_running_requests=True)
    replies = [outputs[index].outputs[0] for index in range(len(prompts))]
    return [
        (
            list(reply.token_ids),
            [each[token].logprob for each, token in zip(reply.logprobs, reply.token_ids, strict=True)],
        )
        for reply in replies
    ], sum(output.num_cached_tokens or 0 for output in outputs.values())


def assert_same(actual, expected):
    assert [tokens for tokens, _ in actual] == [tokens for tokens, _ in expected]
    torch.testing.assert_close(
        *(torch.tensor([scores for _, scores in each]) for each in (actual, expected)), atol=2e-3, rtol=0
    )


def metric(llm, name):
    return next(each.value for each in llm.get_metrics() if each.name == f"vllm:{name}")
