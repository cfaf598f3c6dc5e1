"""What a user asks a server for, and the pages that follow from it. This file needs no vLLM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PretrainedConfig

from kvpop.cache import page_spec
from kvpop.cache_config import CacheConfig, Placement, resolve
from kvpop.errors import KvpopError
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.spec import model_spec
from kvpop.kernels import PageSpec
from kvpop.loading import open_policy
from kvpop.policy.budget import SYSTEM
from kvpop.serving import ARCHITECTURE, NAME
from kvpop.serving.configs import stored_config
from kvpop.serving.support import refusal

_NO_MARKS = ChatMarks()


@dataclass(frozen=True, kw_only=True)
class ServerConfig(CacheConfig):
    """What a server is asked for.

    Args:
        policy: What decides which tokens stay: pretrained, a folder or Hub id of scorers, a baseline, or FILE.py:CLASS.
        longest_prompt: Where heads differ in slots: give each room for a protected prompt or system message this long.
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
        chat_marks: ChatMarks = _NO_MARKS,
    ) -> None:
        if reason := refusal(config):
            raise KvpopError(reason)
        self.settings = settings
        self.config = config
        self.chat_marks = chat_marks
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
        self.protects_prompts = self.budget.protects_each_its_own
        if settings.longest_prompt and not self.protects_prompts:
            raise KvpopError(
                "longest_prompt makes room for a protected prompt. Set protect_prompt to true or system too."
            )
        self.rules = self.budget.rules(self.shape, self.budget.protected(settings.longest_prompt or 0))
        self.longest_prompt = min(rule.fewest for rule in self.rules) - self.budget.window
        self.most_protected = max(self.budget.protected(0), self.longest_prompt)
        self.policy.bind(self.shape, self.budget, plan.seed, torch.device(device))

    @classmethod
    def of(cls, model: Any, device: str | torch.device = "cpu", tokenizer: Any = None) -> "Service":
        """From vLLM's `ModelConfig`. Only with the `tokenizer` does it know the parts of a chat."""
        settings = ServerConfig.of_overrides(model.hf_overrides)
        return cls(settings, stored_config(model), model.dtype, device, ChatMarks.of(tokenizer))

    def protected(self, tokens: Sequence[int]) -> int:
        """Count the leading tokens of a prompt that are never evicted. `check_prompt` has seen that they fit."""
        if not self.protects_prompts:
            return self.budget.protected(0)
        return max(self.budget.sinks, min(self._to_protect(tokens), self.longest_prompt))

    def check_marks(self) -> None:
        if self.budget.protect_prompt == SYSTEM:
            self.chat_marks.check_finds_system()

    def check_prompt(self, tokens: Sequence[int]) -> None:
        length = self._to_protect(tokens)
        if self.protects_prompts and length > self.longest_prompt:
            what = (
                "system message, with the tools and any question that the template joins to it,"
                if self.budget.protect_prompt == SYSTEM
                else "prompt,"
            )
            flags = "--budget and --longest_prompt" if self.budget.allocation else "--budget"
            raise KvpopError(
                f"This server never evicts a {what} and has room for {self.longest_prompt} tokens of one in its "
                f"budget of {self.budget.slots}; this one has {length}. Shorten it, or start the server with a "
                f"higher {flags}, or with --protect_prompt false."
            )

    def heads(self, rank: int, ranks: int) -> list[slice]:
        """Return each layer's KV heads on one rank. With more ranks than heads, neighbours have the same."""
        counts = (layer.kv_heads for layer in self.shape.heads)
        return [
            slice(rank * count // ranks, rank * count // ranks + max(1, count // ranks)) for count in counts
        ]

    def layout(self, rank: int = 0, ranks: int = 1) -> PageSpec:
        """Lay out one rank's part of a page."""
        return page_spec(
            self.policy, self.budget, self.rules, self.shape, self.dtype, self.heads(rank, ranks)
        )

    def _to_protect(self, tokens: Sequence[int]) -> int:
        return self.chat_marks.system_length(tokens) if self.budget.protect_prompt == SYSTEM else len(tokens)
