"""FSDP2, with checkpoints in the same single file as every other strategy's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from kvpop.train.checkpoint import read_checkpoint, saved_parameters
from kvpop.train.distiller import Distiller


class ShardedStrategy(ModelParallelStrategy):
    """Shards over all processes, each a data-parallel rank. Only what is trained is ever gathered."""

    def __init__(self) -> None:
        super().__init__(save_distributed_checkpoint=False)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def shard(self, distiller: Distiller, dtype: torch.dtype) -> None:
        """Make one unit for each decoder layer, gathered in `dtype`, and one for whatever else is trained."""
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        precision = MixedPrecisionPolicy(
            param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        for model in distiller.models.children():
            for layer in model.get_decoder().layers:  # type: ignore[operator]
                fully_shard(layer, mesh=mesh, mp_policy=precision)
        frozen = {
            weight
            for weight in distiller.parameters()
            if not weight.requires_grad and not isinstance(weight, DTensor)
        }
        fully_shard(distiller, mesh=mesh, reshard_after_forward=False, ignored_params=frozen)
        # Like `forward`, they need the weights gathered.
        register_fsdp_forward_method(distiller, "validate")
        register_fsdp_forward_method(distiller, "damage")

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return {name: self._gathered(weight) for name, weight in self._parameters().items()}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict()
        moments = {
            index: {k: self._gathered(v) for k, v in entry.items()} for index, entry in state["state"].items()
        }
        return {**state, "state": moments}

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(checkpoint_path))

    @torch.no_grad()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        for name, weight in self._parameters().items():
            weight.copy_(_sharded_like(weight, checkpoint["state_dict"][name]))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,) = self.optimizers
        (state,) = checkpoint["optimizer_states"]
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        moments = {
            index: {k: _sharded_like(weights[index], v) if v.ndim else v.clone() for k, v in entry.items()}
            for index, entry in state["state"].items()
        }
        optimizer.load_state_dict({**state, "state": moments})

    def _parameters(self) -> dict[str, Tensor]:
        module: Any = self.lightning_module
        reshard(module.distiller)
        return saved_parameters(module)

    def _gathered(self, tensor: Tensor) -> Tensor:
        whole = tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]
        return whole.cpu() if self.is_global_zero else torch.empty(0)


def reshard(distiller: Distiller) -> None:
    """Shard the root unit again, if there is one. It stays gathered after a forward pass with no backward pass."""
    if isinstance(distiller, FSDPModule):
        distiller.reshard()


def _sharded_like(weight: Tensor, whole: Tensor) -> Tensor:
    if not isinstance(weight, DTensor):
        return whole
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).clone()
