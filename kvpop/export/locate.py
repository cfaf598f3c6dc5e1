"""Finding an export on disk or on the Hugging Face Hub."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download

from kvpop.errors import KvpopError


def locate_export(name: str) -> Path | None:
    """The folder that `name` stands for, or None if it is neither a path that exists nor like a Hub id."""
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    # A missing folder inside one that exists is a slip of the hand, not a Hub id.
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or path.parent.is_dir():
        return None
    try:
        return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise KvpopError(
            f"{name!r} is not a folder here, and the Hub has no such export for you: {reason}"
        ) from error
