"""What a user asks a server for, and the pages that follow from it. This file needs no vLLM."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, StrictBool, StrictInt, ValidationError
from transformers import PretrainedConfig

from kvpop.cache import page_spec
from kvpop.cache_config import CacheConfig, Placement, resolve
from kvpop.errors import KvpopError
from kvpop.export.bundled import BundledScorers
from kvpop.hf.configs import shape_of
from kvpop.kernels import PageSpec
from kvpop.loading import open_policy
from kvpop.serving import ARCHITECTURE, NAME

# vLLM replaces parts of a model by its own, so each family has to be checked in it.
FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3_text")


class Settings(BaseModel):
    """As the arguments of `kvpop.attach`. With `protect_prompt`, every head makes room for `longest_prompt` tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    policy: str
    budget: StrictInt | None = None
    memory: StrictInt | str | None = None
    bits: StrictInt | None = None
    sinks: StrictInt | None = None
    window: StrictInt | None = None
    protect_prompt: StrictBool | StrictInt | None = None
    longest_prompt: PositiveInt | None = None
    seed: int = 0
    allow_other_weights: bool = False

    @classmethod
    def of(cls, overrides: Any) -> "Settings":
        """From the user's own `hf_overrides`. A model's config is never read: a policy's name can run code."""
        try:
            return cls.model_validate(overrides.get(NAME, {}) if isinstance(overrides, dict) else {})
        except ValidationError as error:
            problem = error.errors()[0]
            raise KvpopError(
                f'In hf_overrides, "{NAME}" must be such as {{"policy": "pretrained", "budget": 256}}, with keys '
                f"from {', '.join(cls.model_fields)}. {'.'.join(map(str, problem['loc']))}: {problem['msg']}."
            ) from None

    def overrides(self) -> dict[str, Any]:
        # Without the last, vLLM would refuse a --max-model-len above the trained length.
        return {
            "architectures": [ARCHITECTURE],
            NAME: self.model_dump(exclude_defaults=True),
            "model_max_length": 2**30,
        }


class Service:
    """`settings` for the model of `config`. Refuses all that can be known to fail without the model's weights."""

    def __init__(
        self,
        settings: Settings,
        config: PretrainedConfig,
        dtype: torch.dtype,
        device: str | torch.device = "cpu",
    ) -> None:
        if config.get_text_config() is not config:
            raise KvpopError(
                "kvpop serves only text models, and this one also reads images. Use its text model."
            )
        if config.model_type not in FAMILIES:
            raise KvpopError(
                f"kvpop has not been checked inside vLLM with models of type {config.model_type}, only with "
                f"{', '.join(FAMILIES)}. Run this one with kvpop.attach."
            )
        self.settings = settings
        self.config = config
        self.shape = shape_of(config)
        loaded = open_policy(settings.policy, BundledScorers(self.shape))
        if not loaded.policy.eviction.bounded:
            raise KvpopError("dms has no fixed size, and a server's pages do. Run it with kvpop.attach.")
        plan = resolve(loaded, CacheConfig.taken_from(settings.model_dump()), Placement(self.shape, dtype))
        self.loaded = plan.loaded
        self.policy = plan.loaded.policy
        self.budget = plan.budget
        self.dtype = dtype
        self.protects_prompts = self.budget.protect_prompt is True
        if settings.longest_prompt and not self.protects_prompts:
            raise KvpopError(
                "longest_prompt makes room for a protected prompt. Set protect_prompt to true too."
            )
        self.rules = self.budget.rules(self.shape, self.budget.protected(settings.longest_prompt or 0))
        self.longest_prompt = min(rule.fewest for rule in self.rules) - self.budget.window
        self.policy.bind(self.shape, self.budget, settings.seed, torch.device(device))

    @classmethod
    def of(cls, model: Any, device: str | torch.device = "cpu") -> "Service":
        """From vLLM's `ModelConfig`."""
        return cls(Settings.of(model.hf_overrides), model.hf_config, model.dtype, device)

    def check_prompt(self, length: int) -> None:
        if self.protects_prompts and length > self.longest_prompt:
            flags = "--budget and --longest_prompt" if self.budget.allocation else "--budget"
            raise KvpopError(
                f"This server never evicts a prompt, and has room for {self.longest_prompt} tokens of one in its "
                f"budget of {self.budget.slots}; this prompt has {length}. Shorten it, or start the server with a "
                f"higher {flags}, or with --protect_prompt false."
            )

    def heads(self, rank: int, ranks: int) -> slice:
        """The KV heads of one rank of tensor parallelism. With more ranks than heads, neighbours have the same."""
        first = rank * self.shape.kv_heads // ranks
        return slice(first, first + max(1, self.shape.kv_heads // ranks))

    def layout(self, rank: int = 0, ranks: int = 1) -> PageSpec:
        """Lay out one rank's part of a page."""
        return page_spec(
            self.policy, self.budget, self.rules, self.shape, self.dtype, self.heads(rank, ranks)
        )
