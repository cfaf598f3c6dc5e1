"""safetensors files with a checksum, so that one whose numbers have changed on disk is refused."""

import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from kvpop.errors import KvpopError, WriteError


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, str] | None = None) -> None:
    """Write the tensors with their checksum. `path` is a draft from `atomic_path`."""
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    try:
        save_file(tensors, path, {**(header or {}), "checksum": _checksum(tensors)})
    except SafetensorError as error:
        # How it reports a write that failed.
        raise OSError(str(error)) from error


def read_tensors(path: Path, fix: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read and check the tensors, and return them with the header. `fix` says how to get the file again."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise KvpopError(f"{path} is missing, truncated or of another kind ({error}). {fix}") from error
    # Files of the first release have none.
    if "checksum" in header and header["checksum"] != _checksum(tensors):
        raise KvpopError(f"{path} is damaged: its numbers have changed since it was written. {fix}")
    return tensors, header


def in_temporary_file(tensor: Tensor) -> Tensor:
    """Return a copy that is mapped from a file with no name, which no other user can read, and which goes with it."""
    data = tensor.detach().cpu().contiguous().view(torch.uint8).numpy()
    try:
        with tempfile.TemporaryFile() as file:
            # Not through the map, where a full disk would kill the process.
            file.write(data.data)
            file.flush()
            mapped = numpy.memmap(file, numpy.uint8, "c", shape=data.shape)
    except OSError as error:
        raise WriteError(
            f"Cannot write a temporary file: {error}. Set TMPDIR to a folder with room."
        ) from error
    return torch.from_numpy(mapped).view(tensor.dtype)


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            raw = tensors[name].flatten().view(torch.uint8).numpy()
            total = zlib.crc32(raw.data, total)
    return f"{total:08x}"
