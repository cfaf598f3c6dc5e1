"""The scorers that come with kvpop, under the one name `pretrained`."""

from pathlib import Path

from kvpop.errors import KvpopError
from kvpop.export.format import CONFIG_FILE, read_config
from kvpop.policy import ModelIdentity, ModelShape

PRETRAINED = "pretrained"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path(__file__).parent.parent / PRETRAINED


def bundled_export(shape: ModelShape | None) -> Path:
    """Return the export that `pretrained` stands for: that for a model of this `shape`, or for the `DEFAULT_MODEL`."""
    if found := exports_for(shape, FOLDER):
        return found[0]
    names = ", ".join(backbone.name for backbone in _backbones(FOLDER).values())
    raise KvpopError(
        f"{PRETRAINED} has scorers for {names}, and none for a model with {shape}. Use one of those, or train "
        "scorers for this one, which needs no data: kvpop fit MODEL, with its Hub id or folder for MODEL."
    )


def exports_for(shape: ModelShape | None, root: Path) -> list[Path]:
    """Return the exports in `root` that are for a model of this `shape`, or for the `DEFAULT_MODEL`."""
    return [
        folder
        for folder, backbone in _backbones(root).items()
        if (backbone.name == DEFAULT_MODEL if shape is None else shape.fits_scorers_of(backbone.shape))
    ]


def _backbones(root: Path) -> dict[Path, ModelIdentity]:
    return {path.parent: read_config(path).backbone for path in sorted(root.glob(f"*/{CONFIG_FILE}"))}
