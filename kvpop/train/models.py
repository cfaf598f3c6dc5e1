"""The student, and the dense teacher that it is distilled from."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpop.data import TrainingBatch
from kvpop.errors import KvpopError
from kvpop.export import Tuning
from kvpop.hf.identity import describe
from kvpop.hf.layers import layer_devices
from kvpop.hf.linear import Run
from kvpop.hf.mamba import bypassed_modules
from kvpop.hf.models import load_model
from kvpop.hf.routing import Attend, route, routing_arguments
from kvpop.hf.wrappers import twin_of
from kvpop.train.recipe import Recipe


class Models(nn.Module):
    """Holds frozen weights in `dtype`, and trained ones in fp32. A `student` is used as it is, and never changed."""

    def __init__(self, recipe: Recipe, dtype: torch.dtype, student: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.tuning = recipe.backbone
        full = recipe.backbone == "full"
        if student is None:
            self.student = load_model(recipe.name, torch.float32 if full else dtype).requires_grad_(False)
            self.frozen_copy = load_model(recipe.name, dtype).requires_grad_(False) if full else None
        else:
            _check_trainable(student, recipe.backbone)
            self.student = _frozen(copy.deepcopy(student).float() if full else twin_of(student))
            self.frozen_copy = _frozen(twin_of(student)) if full else None
        self.identity = describe(self.student)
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
            route(model, self._routes)

    @contextmanager
    def teacher(self) -> Iterator[PreTrainedModel]:
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self.tuning == "lora":
                from peft.helpers import rescale_adapter_scale

                # Not disable_adapter, which flips requires_grad under the feet of DDP and FSDP.
                stack.enter_context(rescale_adapter_scale(self.student, 0.0))
            yield self.student if self.frozen_copy is None else self.frozen_copy


def hidden_states(model: PreTrainedModel, batch: TrainingBatch, attend: Attend) -> Tensor:
    """Return the last layer's output, `[b, S, C]`."""

    def each_document(_: int, run: Run, hidden: Tensor) -> Tensor:
        output = torch.zeros_like(hidden)
        for span in batch.spans:
            tokens = slice(span.row, span.row + 1), slice(span.start, span.stop)
            output[tokens] = run(hidden[tokens], ())
        return output

    routing = routing_arguments(attend, batch.position_ids, each_document)
    return model.get_decoder()(input_ids=batch.input_ids, use_cache=False, **routing).last_hidden_state


def _check_trainable(model: PreTrainedModel, tuning: Tuning) -> None:
    if any(weight.is_meta for weight in model.parameters()) or len(set(layer_devices(model))) > 1:
        raise KvpopError(
            "Training needs the whole model on one device, and this one is offloaded or spread over several. Load it "
            "on one, in 4 bits if need be; or give its name, with trainer.strategy fsdp2."
        )
    if tuning == "full" and getattr(model, "is_quantized", False):
        raise KvpopError("Quantized weights cannot be trained. Set model.backbone to frozen or lora.")
    if hasattr(model, "peft_config") and tuning != "frozen":
        raise KvpopError(
            "This model already has an adapter, and an export could not tell it from what is trained now. Set "
            "model.backbone to frozen, or merge the adapter first."
        )


def _frozen(model: PreTrainedModel) -> PreTrainedModel:
    return _without_dropout(_without_hub_kernels(model).requires_grad_(False))


def _without_hub_kernels(model: PreTrainedModel) -> PreTrainedModel:
    """Take out the kernels that transformers swaps in on a GPU. Some are for inference, and pass on no gradient."""
    if not model.use_kernels:
        return model
    if not hasattr(model, "reset_kernels"):
        raise KvpopError(
            "This model runs kernels from the Hub, which may give wrong gradients, and this release of transformers "
            "cannot take them out. Load the model with use_kernels=False."
        )
    model.reset_kernels()
    return model


def _without_dropout(model: PreTrainedModel) -> PreTrainedModel:
    for module in model.eval().modules():
        # Outside training mode, bitsandbytes may repack its codes into an order through which no gradient passes.
        module.training = hasattr(module, "quant_state")
    return model


def _add_lora(model: PreTrainedModel, recipe: Recipe) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    layers = model.get_decoder().layers
    inside = set(layers.modules()).difference(*map(bypassed_modules, layers))
    targets = [
        name for name, module in model.named_modules() if module in inside and isinstance(module, nn.Linear)
    ]
    inject_adapter_in_model(
        LoraConfig(r=recipe.lora_rank, lora_alpha=recipe.lora_alpha, target_modules=targets), model
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    _without_dropout(model)


def _checkpoint_layers(model: PreTrainedModel) -> None:
    # transformers 5.27 renamed the method.
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    model.disable_input_require_grads()
    for layer in model.get_decoder().layers:
        # transformers recomputes only layers in training mode. Their children, and so dropout, stay off.
        layer.training = True
