"""What an evaluation is asked for. Each field is a flag of `kvpop eval`, and a keyword of `kvpop.evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kvpop.cache_config import CommonSettings
from kvpop.errors import KvpopError

Precision = Literal["auto", "float32", "bfloat16", "float16"]
EngineName = Literal["transformers", "vllm"]
_USUAL_LENGTH = 1024
# Those that torch takes.
_SEEDS = range(-(2**63), 2**64)


@dataclass(frozen=True, kw_only=True)
class PolicyArgs(CommonSettings):
    """The caches that are compared.

    Args:
        policy: What to compare: pretrained, folders or Hub ids of scorers, baselines such as snapkv, or
            FILE.py:CLASS. LABEL=POLICY names a row. random, which evicts by chance, is always among them.
        model: A Hub id or a folder. The first trained scorers give the default model, size, sinks and window.
        budget: How many tokens each attention head keeps, on average.
        protect_prompt: With own, each policy does as it does when served: random and recency keep the prompt, and
            scorers what they were trained to. Or what no policy may evict: the prompt (true), so many of the first
            tokens, or nothing more (false).
        memory: In place of a budget, the bytes that a request may take, such as 6MB. Each policy keeps as
            many tokens as fit, and tables name the budget that random gets.
        bits: 16 stores keys and values in the model's dtype; 8 and 4 round them. By default each policy has
            what it has when served: 16 with a budget, and 4 in a memory if it can. random always runs at 16 too.
        charge_state: Make a policy pay for its own memory out of its budget. --memory always does.
        seed: For sampling and random policies. Policies that share a label take one seed each.
        against: Other rows to compare each with, beside random.
    """

    policy: Sequence[str]
    model: str = ""
    budget: Sequence[int] = ()
    protect_prompt: bool | int | Literal["own"] = "own"
    memory: Sequence[int | str] = ()
    bits: Sequence[int] = ()
    charge_state: bool = False
    seed: Sequence[int] = (0,)
    against: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not self.seed or not all(seed in _SEEDS for seed in self.seed):
            raise KvpopError(f"seed must be one or more whole numbers that fit 64 bits; got {self.seed}.")


@dataclass(frozen=True, kw_only=True)
class Cases:
    """What they are compared on.

    Args:
        task: kl; lookup; a probe (passcode, planted-fact, fact-name, fact-place, fact-phrase, fact-identifier,
            fact-date, fact-number, multi-key, multi-value, variable-tracking, qa); or a benchmark (math500, gsm8k,
            aime24, aime25, aime26, aime25-26, hmmt, hmmt25, gpqa-diamond, humaneval, livecodebench,
            livecodebench-medium).
        data: Text for kl, documents with questions for lookup, filler for a probe, or a benchmark's problems.
            TASK=SOURCE is for one task.
        length: Tokens of a probe, and at most of a kl document or a generated one for lookup. By default 1024; for
            pretrained with no size, half the length that it was trained on.
        last: Measure kl only on so many final tokens, and only in documents of the full length.
        prompt_length: Take this many leading tokens of each kl document as its prompt.
        limit: How many cases to use, from the start. TASK=COUNT is for one task.
        samples: Replies to each problem of a benchmark.
        max_new_tokens: A benchmark's longest reply.
        temperature: 0 always takes the likeliest token. The model has defaults for temperature, top_p and top_k.
        top_p: Sample from the likeliest tokens that have this much probability together.
        top_k: Sample from this many likeliest tokens.
        allow_code: Run the code that the model writes. It is limited in time and memory, but not sandboxed.
    """

    task: Sequence[str] = ("kl",)
    data: Sequence[str] = ()
    length: int | None = None
    last: int | None = None
    prompt_length: int | None = None
    limit: Sequence[int | str] = ()
    samples: int = 1
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    allow_code: bool = False

    @property
    def tokens(self) -> int:
        return _USUAL_LENGTH if self.length is None else self.length

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise KvpopError(f"--samples must be 1 or more; got {self.samples}.")
        if self.prompt_length is not None and self.prompt_length < 0:
            raise KvpopError(f"--prompt_length must be 0 or more; got {self.prompt_length}.")


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """Where the work is done and kept.

    Args:
        batch_size: Replies to generate at once.
        device: cpu, cuda or cuda:N. Several devices share the work.
        dtype: auto is bfloat16 on a GPU (float16 on one without it) and float32 on the CPU.
        engine: What generates. vllm is far faster with many long replies, and needs kvpop's vllm extra.
        engine_args: Arguments for vllm.LLM, as JSON, such as '{"tensor_parallel_size": 2}'.
        compile: On a GPU, compile the model's step first. By default only if max_new_tokens is 2048 or more.
        output: A folder for the rows and the report. Rows that it already holds are not computed again.
    """

    batch_size: int = 8
    device: Sequence[str] = ("auto",)
    dtype: Precision = "auto"
    engine: EngineName = "transformers"
    engine_args: dict[str, Any] | None = None
    compile: bool | None = None
    output: str = ""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise KvpopError(f"--batch_size must be 1 or more; got {self.batch_size}.")


GROUPS = (PolicyArgs, Cases, Runtime)
