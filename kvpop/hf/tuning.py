"""Applying an export's adapter or weights to a model, for as long as it is attached."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from kvpop.errors import KvpopError
from kvpop.export import Export
from kvpop.hf.layers import weight_of

_DOWN = ".lora_A.default.weight"
_UP = ".lora_B.default.weight"


@contextmanager
def tuned(model: PreTrainedModel, export: Export | None) -> Iterator[dict[str, Tensor]]:
    """Apply it inside the block. Yields the weights that it has replaced, by name."""
    originals: dict[str, Tensor] = {}
    with ExitStack() as undo:
        if export is not None and export.config.tuning == "lora":
            _add_adapter(model, export, undo)
        elif export is not None and export.config.tuning == "full":
            originals = _swap_weights(model, export.weights, undo)
        yield originals


def adapters(export: Export) -> dict[str, tuple[Tensor, Tensor]]:
    """By the name of a linear layer, `down` and `up`: its weight gains `up @ down`."""
    weights = export.weights
    scale = export.config.lora_scale
    names = (name.removesuffix(_DOWN) for name in weights if name.endswith(_DOWN))
    return {name: (weights[name + _DOWN], weights[name + _UP] * scale) for name in names}


def _add_adapter(model: PreTrainedModel, export: Export, undo: ExitStack) -> None:
    """Hooks, not a merge: subtracting an update again would not give back the same bits."""
    modules = dict(model.named_modules())
    for name, (down, up) in adapters(export).items():
        if name not in modules:
            raise KvpopError(f"The export adapts {name}, which this model lacks. Load the plain model.")
        device = weight_of(modules[name], "weight").device
        update = partial(_low_rank_update, down.to(device, model.dtype), up.to(device, model.dtype))
        undo.enter_context(modules[name].register_forward_hook(update))


def _low_rank_update(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + functional.linear(
        functional.linear(inputs[0], down.to(output.device)), up.to(output.device)
    )


def _swap_weights(model: PreTrainedModel, weights: dict[str, Tensor], undo: ExitStack) -> dict[str, Tensor]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # By parameter, since tied weights have several names.
    originals: dict[nn.Parameter, Tensor] = {}
    for name in weights:
        parameter = parameters.get(name)
        if parameter is None or parameter.is_meta or weights[name].shape != parameter.shape:
            raise KvpopError(
                f"The export's {name} fits no weight of this model. Load the plain model, neither quantized nor "
                "offloaded."
            )
        # The originals wait on the host, so that the device holds one model.
        original = originals.setdefault(parameter, parameter.data.cpu())
        undo.callback(_set_data, parameter, original)
        _set_data(parameter, weights[name])
    return {name: originals[parameter] for name, parameter in parameters.items() if parameter in originals}


def _set_data(parameter: nn.Parameter, data: Tensor) -> None:
    parameter.data = data.to(parameter.device, parameter.dtype)
