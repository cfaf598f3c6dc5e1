"""Short passes through vLLM's model, once its weights have loaded: to check what it does, and to fit the smoothing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.mamba.abstract import MambaBase

from kvpop.hf.probe import SmoothingFit, muted, probe_tokens
from kvpop.hf.spec import rope_frequencies
from kvpop.kernels import Rope, Smoothing
from kvpop.kernels.paged.arguments import NO_PERIOD
from kvpop.serving.attention import not_servable
from kvpop.serving.pages import Attend, Pages

# Far enough for slow frequencies to show, and near enough for rounded ones not to.
_DISTANCE = 200
# Of a vector's length. bf16 stays well within it, and another layout or base of RoPE does not.
_TOLERANCE = 0.05


class ModelProbe:
    def __init__(self, model: nn.Module, pages: Pages, config: VllmConfig) -> None:
        # vLLM turns dropout off only later.
        self._model = model.eval()
        self._pages = pages
        self._config = config
        self._service = pages.service
        self._frequencies = rope_frequencies(pages.service.config)
        self._tokens = probe_tokens(pages.service.spec, config.model_config.get_vocab_size())

    def check(self) -> None:
        """Refuse a class whose layers do not call kvpop as transformers' do. Two like tokens each attend alone."""
        spec = self._service.spec
        distance = min(_DISTANCE, spec.trained_length // 2)
        called: list[int] = []

        def alone(layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor | None) -> Tensor:
            is_borrower = len(called) >= len(spec.layers)
            called.append(layer)
            first, later = torch.cat([query, keys], 1).float().cpu()
            expected = Rope(self._frequencies[layer], NO_PERIOD).rotated(first, torch.tensor(distance))
            if not (later - expected).norm() <= _TOLERANCE * expected.norm():
                raise not_servable(self._service, "positions reach its queries and keys in another way")
            if self._service.policy.reads_hidden and hidden is None and not is_borrower:
                raise not_servable(self._service, "its layers' input, which this policy reads, is quantized")
            # The same for both, so that a near tie between experts cannot part them.
            return values[:1].repeat_interleave(query.shape[1] // values.shape[1], 1).expand_as(query)

        self._run(self._tokens[:1].repeat(2), torch.tensor([0, distance]), alone)
        if called != [*range(len(spec.layers)), *(borrower.lender for borrower in spec.borrowers)]:
            raise not_servable(self._service, "its layers do not each attend once, in order")

    def smoothing(self) -> list[Smoothing | None]:
        fit = SmoothingFit(self._pages.attention, self._frequencies)

        def attend(layer: int, query: Tensor, keys: Tensor, values: Tensor, _: Tensor | None) -> Tensor:
            by_head = (each.transpose(0, 1)[None] for each in (query, keys, values))
            return fit.attend(layer, *by_head)[0].transpose(0, 1)

        self._run(self._tokens, torch.arange(len(self._tokens)), attend)
        return fit.found

    @torch.no_grad()
    def _run(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> None:
        device = self._config.device_config.device
        recurrent = [
            each for each in self._model.modules() if isinstance(each, MambaBase) and each is not self._pages
        ]
        # On a GPU, Qwen3.5 goes round its blocks' hooks, but not round those of their last projections.
        endings = [
            part for block in recurrent for part in block.children() if isinstance(part, RowParallelLinear)
        ]
        self._pages.probe = _with_lent_keys(attend)
        try:
            with (
                set_forward_context(None, self._config, num_tokens=len(tokens), skip_compiled=True),
                muted([*recurrent, *endings]),
            ):
                self._model(input_ids=tokens.to(device), positions=positions.to(device))
        finally:
            self._pages.probe = None


def _with_lent_keys(attend: Callable[..., Tensor]) -> Attend:
    """Give a borrower's call its lender's keys and values."""
    lent: dict[int, tuple[Tensor, Tensor]] = {}

    def call(
        layer: int, query: Tensor, keys: Tensor | None, values: Tensor | None, hidden: Tensor | None
    ) -> Tensor:
        if keys is not None and values is not None:
            lent[layer] = (keys.clone(), values.clone())
        return attend(layer, query, *lent[layer], hidden)

    return call
