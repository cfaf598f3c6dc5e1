"""Generating through vLLM inside one of our commands."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import ValidationError

from kvpop.errors import KvpopError, headline
from kvpop.hf.completion import Completion, Sampling, decode
from kvpop.hf.overflow import check_finite
from kvpop.serving import check_plugin, opt_out_of_usage_stats
from kvpop.serving.settings import ServerConfig


@contextmanager
def plain_refusals() -> Iterator[None]:
    """vLLM checks its configuration with pydantic, which wraps each refusal, ours too, in a report of its own."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise KvpopError(
            str(problem.get("ctx", {}).get("error") or f"{problem['loc']}: {problem['msg']}")
        ) from error


@contextmanager
def running_vllm(model: str, settings: ServerConfig | None, arguments: dict[str, Any]) -> Iterator[Any]:
    """A `vllm.LLM` with `arguments`, under kvpop or else dense. Its processes end with the block."""
    opt_out_of_usage_stats()
    check_plugin()
    from vllm import LLM

    overrides = arguments.get("hf_overrides", {}) | (settings.overrides() if settings else {})
    try:
        with plain_refusals():
            llm = LLM(model, **{"config_format": "hf"} | arguments | {"hf_overrides": overrides})
    except (TypeError, RuntimeError) as error:
        raise KvpopError(f"vLLM did not start; its log is above. {headline(error)}") from error
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def complete_all(
    llm: Any, prompts: Sequence[Sequence[int]], sampling: Sampling, seeds: Sequence[int]
) -> Iterator[tuple[int, Completion]]:
    """Each prompt's index and reply, as soon as it ends. vLLM batches them itself."""
    from transformers import GenerationConfig
    from vllm import SamplingParams, TokensPrompt
    from vllm.sampling_params import RequestOutputKind

    engine = llm.llm_engine
    tokenizer = llm.get_tokenizer()
    own = GenerationConfig.from_dict(engine.model_config.try_get_generation_config())
    chosen = sampling.for_samples(1, own).or_else(own)
    options = {
        "max_tokens": chosen.max_new_tokens,
        "temperature": chosen.temperature,
        "top_p": 1.0 if chosen.top_p is None else max(chosen.top_p, 1e-9),
        "top_k": chosen.top_k or 0,
        "min_p": own.min_p or 0.0,
        "repetition_penalty": own.repetition_penalty or 1.0,
        "stop": own.stop_strings,
        # vLLM finds stop strings in the text.
        "detokenize": bool(own.stop_strings),
        "output_kind": RequestOutputKind.FINAL_ONLY,
        # vLLM goes on sampling from logits that have overflowed, and only the tokens' log-probabilities show it.
        "logprobs": 0,
        "flat_logprobs": True,
    }
    for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        (rendered,) = engine.renderer.render_cmpl([TokensPrompt(prompt_token_ids=list(prompt))])
        engine.add_request(str(index), rendered, SamplingParams(seed=seed, **options))
    while engine.has_unfinished_requests():
        for output in engine.step():
            reply = output.outputs[0]
            check_finite(torch.tensor(reply.cumulative_logprob), engine.model_config.dtype)
            tokens = list(reply.token_ids)
            truncated = reply.finish_reason == "length"
            yield int(output.request_id), Completion(tokens, decode(tokenizer, tokens), truncated)
