"""An export is made to be shared, so it names no file or folder of the machine that made it.

Where a local model lies is noted in the user's own cache instead, so that commands still find it there.
"""

import copy
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from kvpop.digests import digest
from kvpop.errors import KvpopError
from kvpop.export.card import OWN_TEXT
from kvpop.files import atomic_path
from kvpop.policy import ModelIdentity

LOCAL_MODEL = "a local model"
HUB_ID = r"\w[\w.-]*/[\w.-]+"
_PUBLIC_SOURCE = rf"(hf|builtin):.*|<\d+ records>|{OWN_TEXT}"


def shareable_model(model: ModelIdentity) -> ModelIdentity:
    """Return `model` without its folder, if it was loaded from one."""
    return model.model_copy(update={"name": LOCAL_MODEL}) if _is_local(model.name) else model


def shareable_training(training: dict[str, Any], model: ModelIdentity) -> dict[str, Any]:
    """Return an export's `training`, with a placeholder for each local path."""
    training = copy.deepcopy(training)
    if "config" not in training:
        return training
    recipe, data = training["config"]["model"], training["config"]["data"]
    if _is_local(model.name) or _is_local(recipe["name"]):
        recipe["name"] = "YOUR_MODEL"
    if recipe.get("init_from") not in (None, "pretrained"):
        recipe["init_from"] = "YOUR_EXPORT"
    if recipe.get("keep_features"):
        recipe["keep_features"] = "YOUR_FOLDER"
    if ":" in recipe["scorer"]:
        recipe["scorer"] = f"YOUR_FILE.py:{recipe['scorer'].rpartition(':')[2]}"
    for name in ("train", "validation"):
        data[name] = _shareable_sources(data[name])
    return training


def note_folder(model: ModelIdentity) -> None:
    """Keep where a local `model` lies, for `loadable_name`."""
    if not Path(model.name).is_dir():
        return
    # With nowhere to write, commands ask for --model.
    with suppress(OSError), atomic_path(_note(model), private=True) as draft:
        draft.write_bytes(os.fsencode(Path(model.name).absolute()))


def loadable_name(model: ModelIdentity) -> str:
    """Return the name by which to load the model of an export."""
    if model.name != LOCAL_MODEL:
        return model.name
    with suppress(OSError):
        folder = os.fsdecode(_note(model).read_bytes())
        if Path(folder).is_dir():
            return folder
    raise KvpopError(
        "These scorers were trained for a model in a local folder, which was moved or is on another machine. "
        "Name it with --model."
    )


def _note(model: ModelIdentity) -> Path:
    name = digest("local model", 1, {"fingerprint": model.fingerprint, "model": model.digest})
    return Path(constants.HF_ASSETS_CACHE, "kvpop", "models", name)


def _is_local(name: str) -> bool:
    has_separator = "/" in name or "\\" in name
    return Path(name).is_dir() or (has_separator and not re.fullmatch(HUB_ID, name))


def _shareable_sources(sources: str | list[Any]) -> str | list[Any]:
    if isinstance(sources, list):
        return list(map(_shareable_sources, sources))
    return sources if re.fullmatch(_PUBLIC_SOURCE, sources) else "YOUR_DATA"
