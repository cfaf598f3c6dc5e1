"""What a user asks a server for, and the pages that follow from it. This file needs no vLLM."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, PositiveInt, StrictBool, StrictInt, ValidationError
from transformers import PretrainedConfig

from kvpop.cache import Layout, Store
from kvpop.errors import KvpopError
from kvpop.export import Backbone
from kvpop.hf.models import shape_of
from kvpop.kernels import Attention
from kvpop.loading import open_policy
from kvpop.serving import ARCHITECTURE, NAME


class Settings(BaseModel):
    """As the arguments of `kvpop.attach`. With `protect_prompt`, every head makes room for `longest_prompt` tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    policy: str
    budget: StrictInt | None = None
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
        return {"architectures": [ARCHITECTURE], NAME: self.model_dump(exclude_defaults=True)}


class Service:
    """`settings` for the model of `config`. Refuses all that can be known to fail without the model's weights."""

    def __init__(
        self, settings: Settings, config: PretrainedConfig, device: str | torch.device = "cpu"
    ) -> None:
        if config.get_text_config() is not config:
            raise KvpopError(
                "kvpop serves only text models, and this one also reads images. Use its text model."
            )
        self.settings, self.config, self.shape = settings, config, shape_of(config)
        self.loaded = open_policy(settings.policy)
        self.policy = self.loaded.policy
        if self.policy.eviction == "gated":
            raise KvpopError("dms has no fixed size, and a server's pages do. Run it with kvpop.attach.")
        self.loaded.check_backbone(Backbone(name=config.name_or_path, fingerprint="", shape=self.shape), True)
        self.budget = self.loaded.budget(
            settings.budget, settings.sinks, settings.window, settings.protect_prompt
        )
        self.protects_prompts = self.budget.protect_prompt is True
        if settings.longest_prompt and not self.protects_prompts:
            raise KvpopError(
                "longest_prompt makes room for a protected prompt. Set protect_prompt to true too."
            )
        self.rules = self.budget.rules(self.shape, self.budget.protected(settings.longest_prompt or 0))
        self.longest_prompt = min(rule.fewest for rule in self.rules) - self.budget.window
        self.policy.bind(self.shape, self.budget, settings.seed, torch.device(device))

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

    def layout(self, dtype: torch.dtype, scales: list[float], rank: int = 0, ranks: int = 1) -> Layout:
        """Of one rank's part of a page. `scales` has each layer's factor on its attention logits."""
        heads = self.heads(rank, ranks)
        rules = [replace(rule, head_slots=rule.head_slots and rule.head_slots[heads]) for rule in self.rules]
        attention = [Attention(*layer) for layer in zip(scales, self.shape.horizons, strict=True)]
        store = Store(dtype, self.shape.head_dim)
        layout = Layout(rules, attention, heads.stop - heads.start, store, self.policy.new_state(1))
        # Ranks score together, even one whose own heads have a slot for all that a sliding window sees.
        layout.ranks = [rule.ranks for rule in self.rules]
        return layout
