"""What a user asks a server for, and the pages that follow from it. This file needs no vLLM."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig

from kvpop.cache import page_spec
from kvpop.cache_config import CacheConfig, Placement, resolve
from kvpop.errors import KvpopError
from kvpop.hf.spec import model_spec
from kvpop.kernels import PageSpec
from kvpop.loading import open_policy
from kvpop.serving import ARCHITECTURE, NAME

# vLLM replaces parts of a model by its own, so each family has to be checked in it.
FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3_text")


@dataclass(frozen=True, kw_only=True)
class ServerConfig(CacheConfig):
    """What a server is asked for.

    Args:
        policy: What decides which tokens stay: pretrained, a folder or Hub id of scorers, a baseline, or FILE.py:CLASS.
        longest_prompt: Where heads differ in slots: give each room for a protected prompt this long.
    """

    policy: str
    longest_prompt: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.policy, str):
            raise KvpopError(f"policy must be a name, such as pretrained; got {self.policy!r}.")
        if self.longest_prompt is not None and not (
            type(self.longest_prompt) is int and self.longest_prompt > 0
        ):
            raise KvpopError(f"longest_prompt must be a count of tokens; got {self.longest_prompt!r}.")

    @classmethod
    def of_overrides(cls, overrides: Any) -> "ServerConfig":
        """Read the user's own `hf_overrides`. A model's config is never read: a policy's name can run code."""
        given = overrides.get(NAME) if isinstance(overrides, dict) else None
        if not isinstance(given, dict) or "policy" not in given:
            raise KvpopError(
                f'In hf_overrides, "{NAME}" must be such as {{"policy": "pretrained", "budget": 256}}, with keys '
                f"from {', '.join(cls.__dataclass_fields__)}."
            )
        return cls.of(given)

    def overrides(self) -> dict[str, Any]:
        own = {"policy": self.policy} | (
            {"longest_prompt": self.longest_prompt} if self.longest_prompt else {}
        )
        # Without the last, vLLM would refuse a --max-model-len above the trained length.
        return {"architectures": [ARCHITECTURE], NAME: own | self.given(), "model_max_length": 2**30}


class Service:
    """`settings` for the model of `config`. Refuses all that can be known to fail without the model's weights."""

    def __init__(
        self,
        settings: ServerConfig,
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
        self.spec = model_spec(config)
        self.shape = self.spec.shape
        loaded = open_policy(settings.policy, self.shape)
        if not loaded.policy.eviction.bounded:
            raise KvpopError("dms has no fixed size, and a server's pages do. Run it with kvpop.attach.")
        plan = resolve(loaded, settings, Placement(self.shape, dtype))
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
        self.policy.bind(self.shape, self.budget, plan.seed, torch.device(device))

    @classmethod
    def of(cls, model: Any, device: str | torch.device = "cpu") -> "Service":
        """From vLLM's `ModelConfig`."""
        return cls(ServerConfig.of_overrides(model.hf_overrides), model.hf_config, model.dtype, device)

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
