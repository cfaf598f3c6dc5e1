"""The YAML files that come with kvpop: presets for `fit`, and suites for `eval`."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kvpop.errors import KvpopError, headline


class NamedConfigs(NamedTuple):
    noun: str
    folder: Path

    @property
    def paths(self) -> dict[str, Path]:
        return dict(sorted((path.stem, path) for path in self.folder.rglob("*.yaml")))

    def locate(self, name: str | os.PathLike[str]) -> Path:
        """A file, or else one of these by its name."""
        if not Path(name).is_file() and name not in self.paths:
            raise KvpopError(
                f"The config {name} is neither a file nor a {self.noun} ({', '.join(self.paths)})."
            )
        return Path(name) if Path(name).is_file() else self.paths[str(name)]

    def read(self, name: str | os.PathLike[str]) -> dict[str, Any]:
        path = self.locate(name)
        try:
            return dict(yaml.safe_load(path.read_bytes()))
        except (yaml.YAMLError, TypeError, ValueError) as error:
            raise KvpopError(f"{path} is not YAML with a key for each setting: {headline(error)}") from error


PRESETS = NamedConfigs("preset", Path(__file__).parent / "presets")
SUITES = NamedConfigs("suite", Path(__file__).parent / "suites")
