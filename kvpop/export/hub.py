"""Where exports are: in a folder, in this package, or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from huggingface_hub import HfApi, snapshot_download

from kvpop.errors import KvpopError, headline
from kvpop.export.bundled import PRETRAINED, bundled_export
from kvpop.export.format import BACKBONE_FILE, CONFIG_FILE, FILES, SCORERS_FILE
from kvpop.export.local_names import HUB_ID
from kvpop.policy import ModelShape
from kvpop.transfers import transferring


def locate_export(name: str | os.PathLike[str], shape: ModelShape | None = None) -> Path | None:
    """The folder that `name` stands for, or None if it is neither a path that exists nor like a Hub id."""
    if isinstance(name, str) and name.lower() == PRETRAINED:
        if Path(name, SCORERS_FILE).exists():
            raise KvpopError(
                f"{name} names both kvpop's own scorers and an export in this folder. "
                f"Write ./{name} for the export, or rename it."
            )
        return bundled_export(shape)
    name = os.fspath(name)
    path = Path(name).expanduser()
    if name and path.exists():
        return path
    # A missing folder inside one that exists is a slip of the hand, not a Hub id.
    if not re.fullmatch(HUB_ID, name) or path.parent.is_dir():
        return None
    with transferring(f"{name!r} is not a folder here, and cannot be downloaded"):
        try:
            return Path(snapshot_download(name, allow_patterns=[CONFIG_FILE, SCORERS_FILE, BACKBONE_FILE]))
        except (OSError, ValueError) as error:
            raise KvpopError(
                f"{name!r} is not a folder here, and the Hub has no such export for you: {headline(error)}"
            ) from error


def push_export(folder: Path, repository: str, private: bool) -> str:
    """Upload in one commit, and return the repository's address."""
    api = HfApi()
    failure = f"The export is in {folder}, but was not pushed to {repository}"
    with transferring(failure):
        try:
            created = api.create_repo(repository, private=private, exist_ok=True)
            # A repository that exists stays as it is, whatever was asked for.
            may_upload = not private or api.repo_info(created.repo_id).private
            if may_upload:
                api.upload_folder(
                    repo_id=created.repo_id,
                    folder_path=folder,
                    allow_patterns=list(FILES),
                    commit_message="Upload kvpop scorers",
                )
        except (OSError, ValueError) as error:
            raise KvpopError(
                f"{failure}: {headline(error)} Check the name, and log in with `hf auth login`."
            ) from error
    if not may_upload:
        raise KvpopError(
            f"{failure}, which everyone can read. Name a private or a new repository, or give --private false to "
            "publish it."
        )
    return str(created)
