"""The scorers that come with kvpop, under the one name `pretrained`."""

from pathlib import Path
from typing import NamedTuple

from kvpop.errors import KvpopError
from kvpop.export.format import CONFIG_FILE, read_config
from kvpop.policy import ModelShape

PRETRAINED = "pretrained"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FOLDER = Path(__file__).parent.parent / PRETRAINED


class BundledScorers(NamedTuple):
    """Says which export `pretrained` is: that for a model of this `shape`, or else for the `DEFAULT_MODEL`."""

    shape: ModelShape | None = None
    retired: bool = False
    """Prefer the one that an earlier release had. It stays for the sake of the caches that were saved with it."""

    def folder(self) -> Path:
        backbones = {
            path.parent: read_config(path).backbone
            for root in [_FOLDER / "retired"] * self.retired + [_FOLDER]
            for path in sorted(root.glob(f"*/{CONFIG_FILE}"))
        }
        for folder, backbone in backbones.items():
            if str(backbone.shape) == str(self.shape) if self.shape else backbone.name == DEFAULT_MODEL:
                return folder
        raise KvpopError(
            f"{PRETRAINED} has scorers for {', '.join(each.name for each in backbones.values())}, and none for a "
            f"model with {self.shape}. Use one of those, or train scorers for this one with `kvpop fit`."
        )


ANY_MODEL = BundledScorers()
