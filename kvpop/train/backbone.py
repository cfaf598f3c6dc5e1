"""The student, and the dense teacher that it is distilled from."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpop.data import Batch
from kvpop.hf.identity import describe
from kvpop.hf.linear import Run
from kvpop.hf.models import load_model
from kvpop.hf.routing import Attend, routed, routing_arguments
from kvpop.train.recipe import Recipe


class Models(nn.Module):
    """Frozen weights are held in `dtype`, and trained ones in fp32. A `student` saves loading one."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype, student: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.tuning = recipe.backbone
        full = recipe.backbone == "full"
        self.student = student or load_model(recipe.name, torch.float32 if full else dtype)
        self.student.requires_grad_(False)
        self.frozen_copy = load_model(recipe.name, dtype).requires_grad_(False) if full else None
        self.description = describe(self.student)
        if full:
            self.student.get_decoder().requires_grad_(True)
            self.student.get_output_embeddings().requires_grad_(True)
        elif recipe.backbone == "lora":
            _add_lora(self.student, recipe)
        if recipe.activation_checkpointing:
            _checkpoint_layers(self.student)
        # Open for good: the backward pass of a checkpointed layer runs attention again.
        self._routes = ExitStack()
        for model in self.children():
            self._routes.enter_context(routed(model))

    @contextmanager
    def teacher(self) -> Iterator[PreTrainedModel]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.tuning == "lora":
                from peft.helpers import rescale_adapter_scale

                # Not disable_adapter, which flips requires_grad under the feet of DDP and FSDP.
                stack.enter_context(rescale_adapter_scale(self.student, 0.0))
            yield self.student if self.frozen_copy is None else self.frozen_copy


def hidden_states(model: PreTrainedModel, batch: Batch, attend: Attend) -> Tensor:
    """The last layer's output, `[b, S, C]`."""

    def each_document(_: int, run: Run, hidden: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        for span in batch.spans:
            tokens = slice(span.row, span.row + 1), slice(span.start, span.stop)
            output[tokens] = run(hidden[tokens], ())
        return output

    routing = routing_arguments(attend, batch.position_ids, each_document)
    return model.get_decoder()(input_ids=batch.input_ids, use_cache=False, **routing).last_hidden_state


def _add_lora(model: PreTrainedModel, recipe: Recipe) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    inside = set(model.get_decoder().layers.modules())
    targets = [
        name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear)
    ]
    inject_adapter_in_model(
        LoraConfig(r=recipe.lora_rank, lora_alpha=recipe.lora_alpha, target_modules=targets), model
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    model.eval()


def _checkpoint_layers(model: PreTrainedModel) -> None:
    # transformers 5.27 renamed the method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()
    for layer in model.get_decoder().layers:
        # transformers recomputes only layers in training mode. Their children, and so dropout, stay off.
        layer.training = True
