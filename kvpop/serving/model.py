"""The model that vLLM runs: its own class for the family, with each layer's attention sent to the pages."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import get_temporal_copy_spec
from vllm.model_executor.model_loader.utils import configure_quant_config
from vllm.model_executor.models.interfaces import SupportsLoRA
from vllm.model_executor.models.interfaces_base import VllmModelForTextGeneration
from vllm.model_executor.models.utils import WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.kv_cache_interface import KVCacheGroup, KVCacheLayerConfig

from kvpop.hf.probe import PROBE_TOKENS
from kvpop.hf.spec import rope_frequencies
from kvpop.kernels import FULL_PRECISION, Attention, Rope
from kvpop.serving import ARCHITECTURE
from kvpop.serving.attention import take_over
from kvpop.serving.configs import text_architectures
from kvpop.serving.pages import Pages, one_group
from kvpop.serving.probe import ModelProbe
from kvpop.serving.settings import Service
from kvpop.serving.weights import Checkpoint

# Where a checkpoint that also reads images keeps its text model, and where the text model's own class has it.
_TEXT_PREFIXES = {"model.language_model.": "model.", "language_model.model.": "model.", "language_model.": ""}
_TEXT_WEIGHT = re.compile(r"(model\.)?language_model\.|lm_head\.")


class KvpopForCausalLM(VllmModelForTextGeneration, SupportsLoRA, nn.Module):
    """What vLLM is told of every model under kvpop. Calling it builds a subclass of the model's own class."""

    # So that vLLM runs recurrent layers if there are any, and caches prefixes by default.
    is_hybrid = True

    def __new__(cls, *, vllm_config: VllmConfig, prefix: str = "") -> Any:
        # vLLM builds a model under its dtype and device, and scorers stay in fp32.
        with set_default_torch_dtype(torch.float32), torch.device("cpu"):
            service = Service.of(vllm_config.model_config, vllm_config.device_config.device)
        config = _text_only(vllm_config)
        model = config.model_config
        own, _ = model.registry.resolve_model_cls(text_architectures(service.config), model)
        if config.quant_config is not None:
            if config is not vllm_config:
                config.quant_config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=_TEXT_PREFIXES))
            configure_quant_config(config.quant_config, own)
        return type(own.__name__, (Paged, own), {})(vllm_config=config, prefix=prefix, service=service)

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        """vLLM looks for these arguments."""

    @classmethod
    def get_kv_cache_groups(
        cls, config: VllmConfig, layers: dict[str, KVCacheLayerConfig]
    ) -> list[KVCacheGroup]:
        return [one_group(config, layers)]


class Paged:
    """Goes before one of vLLM's model classes."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str, service: Service) -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        self._kvpop_config = vllm_config
        self._paged = take_over(self._module, vllm_config, service)
        with set_default_torch_dtype(torch.float32):
            self.pages = Pages(vllm_config, service)
        most_tokens = max(vllm_config.scheduler_config.max_num_batched_tokens, PROBE_TOKENS)
        self._positions = torch.zeros(most_tokens, dtype=torch.int64, device=vllm_config.device_config.device)
        init_logger("vllm.kvpop").info(
            "kvpop: %s in %d slots a head at %d bits, %d bytes a request on each rank.",
            service.settings.policy,
            service.budget.slots,
            service.budget.bits,
            self.pages.nbytes + _recurrent_bytes(vllm_config, self.pages),
        )

    def forward(self, input_ids: Tensor | None, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        if period := self.pages.service.spec.rope_period:
            # As `Rope` expects, and at one address, which a CUDA graph holds.
            positions = torch.remainder(positions, period, out=self._positions[: len(positions)])
        return super().forward(input_ids, positions, *args, **kwargs)  # type: ignore[misc]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        service = self.pages.service
        with set_default_torch_dtype(torch.float32):
            checkpoint = Checkpoint(service)
        weights = checkpoint.checked_and_tuned(weights)
        if service.config.get_text_config() is not service.config:
            text = ((name, weight) for name, weight in weights if _TEXT_WEIGHT.match(name))
            weights = WeightsMapper(orig_to_new_prefix=_TEXT_PREFIXES).apply(text)
        return super().load_weights(weights)  # type: ignore[misc]

    def process_weights_after_loading(self) -> None:
        """vLLM calls this once the weights can be run, and before it makes the pages."""
        if own := getattr(super(), "process_weights_after_loading", None):
            own()
        pages = self.pages
        with set_default_torch_dtype(torch.float32):
            pages.attention = self._attention()
            probe = ModelProbe(self._module, pages, self._kvpop_config)
            probe.check()
            if pages.service.budget.bits != FULL_PRECISION:
                found = zip(pages.attention, probe.smoothing(), strict=True)
                pages.attention = [each._replace(smoothing=smoothing) for each, smoothing in found]

    @classmethod
    def get_mamba_state_copy_funcs(cls, mamba_types: Iterable[Any]) -> dict[Any, tuple[Any, ...]]:
        """vLLM asks how to move a state to a request's next block, though here no request has a second."""
        return dict.fromkeys(mamba_types, (get_temporal_copy_spec,))

    @property
    def _module(self) -> nn.Module:
        assert isinstance(self, nn.Module)
        return self

    def _attention(self) -> list[Attention]:
        """Return how each layer attends: its spec, with the numbers that only the loaded model has."""
        service = self.pages.service
        device = self._kvpop_config.device_config.device
        period = service.spec.rope_period
        owners = [(paged, parent) for paged, parent in self._paged.items() if not paged.borrows]
        layers = zip(service.spec.layers, rope_frequencies(service.config), owners, strict=True)
        found = []
        for layer, frequencies, (paged, parent) in layers:
            sinks = (
                parent.get_parameter(layer.learned_sinks).detach().float() if layer.learned_sinks else None
            )
            attention = Attention(
                scale=paged.scale,
                sliding_window=layer.sliding_window,
                softcap=layer.softcap,
                sink_logits=sinks,
                rope=None if period is None else Rope(frequencies.to(device), period),
            )
            found.append(attention)
        return found


def _text_only(config: VllmConfig) -> VllmConfig:
    """Return the configuration for the text model of a checkpoint that may also read images."""
    model = config.model_config
    if model.hf_text_config is model.hf_config:
        return config
    text = config.with_hf_config(model.hf_text_config, architectures=[ARCHITECTURE])
    text.model_config.hf_text_config = text.model_config.hf_config
    if hasattr(model.hf_config, "tie_word_embeddings"):
        text.model_config.hf_config.tie_word_embeddings = model.hf_config.tie_word_embeddings
    return text


def _recurrent_bytes(config: VllmConfig, pages: Pages) -> int:
    layers = config.compilation_config.static_forward_context.values()
    recurrent = (layer for layer in layers if isinstance(layer, MambaBase) and layer is not pages)
    return sum(layer.get_kv_cache_spec(config).page_size_bytes for layer in recurrent)
