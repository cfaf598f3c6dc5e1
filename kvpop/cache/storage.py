"""A cache in one safetensors file, tied to the model and the policy that filled it."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from kvpop.cache.slots import Slots
from kvpop.cache.state import CacheState, Rows
from kvpop.errors import KvpopError
from kvpop.files import atomic_path, check_format

FORMAT, FORMAT_VERSION = "kvpop-cache", 1


def save_state(state: CacheState, path: Path, origin: dict[str, str]) -> None:
    """`origin` says what filled the cache; `load_state` holds the file to it."""
    tensors = {name: tensor.contiguous() for name, tensor in state.tensors().items()}
    with atomic_path(path) as draft:
        header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "room": str(state.room)}
        save_file(tensors, draft, header | origin)


def load_state(state: CacheState, path: Path, origin: dict[str, str], devices: list[torch.device]) -> None:
    """Replace `state` with the file's, or raise and leave it alone. `devices` has one entry a layer."""
    with torch.inference_mode(False):
        tensors, room = _read(path, origin)
        try:
            rows = Rows(*(tensors[f"rows.{name}"].to(devices[0]) for name in Rows._fields))
            layers = [
                Slots(*(tensors[f"layers.{layer}.{name}"].to(device) for name in Slots._fields))
                for layer, device in enumerate(devices if len(rows.lengths) else [])
            ]
            fresh = state.policy.new_state(len(rows.lengths)) if layers else {}
            memory = {name: tensors[f"memory.{name}"].to(like.device) for name, like in fresh.items()}
        except KeyError as error:
            raise KvpopError(f"{path} lacks the tensor {error}. Save the cache again.") from error
    state.reset()
    state.make_room(room)
    state.rows, state.memory = rows, memory
    with torch.inference_mode(False):
        for slots in layers:
            state.add_layer(slots)
    state.pin()


def _read(path: Path, origin: dict[str, str]) -> tuple[dict[str, torch.Tensor], int]:
    try:
        with safe_open(path, "pt") as file:
            saved = file.metadata() or {}
            check_format(path, saved, FORMAT, FORMAT_VERSION)
            # The model's name may differ, as a folder's does from a Hub id; its fingerprint may not.
            for name in (name for name in origin if name != "model" and saved.get(name) != origin[name]):
                raise KvpopError(
                    f"{path} was saved from {saved.get('model')} with {name} {saved.get(name)}, and this cache is "
                    f"for {origin['model']} with {name} {origin[name]}. Attach with the settings it was saved with."
                )
            # Copies: the cache is written in place, and the file may be replaced while it is in use.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, int(saved["room"])
    except (OSError, SafetensorError, KeyError, ValueError) as error:
        raise KvpopError(f"{path} is missing, truncated or not a saved cache ({error}).") from error
