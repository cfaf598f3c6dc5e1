"""The YAML files that come with kvpop: presets for `fit`, and suites for `eval`."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import get_loader

from kvpop.errors import KvpopError, headline


class NamedConfigs(NamedTuple):
    """Finds the configs in a folder by name.

    One of them may hold only what it changes in another, whose file it gives as `base`. A file that begins with an
    underscore is only a base, and has no name.
    """

    noun: str
    folder: Path

    @property
    def paths(self) -> dict[str, Path]:
        return dict(sorted((path.stem, path) for path in self.folder.rglob("[!_]*.yaml")))

    def locate(self, name: str | os.PathLike[str]) -> Path:
        """Return the file `name`, or else the file of the config with that name."""
        if not Path(name).is_file() and name not in self.paths:
            raise KvpopError(
                f"The config {name} is neither a file nor a {self.noun} ({', '.join(self.paths)})."
            )
        return Path(name) if Path(name).is_file() else self.paths[str(name)]

    def read(self, name: str | os.PathLike[str]) -> dict[str, Any]:
        """Return a config's settings, with those of any base."""
        path = self.locate(name)
        try:
            # The commands' loader, for which 1e-3 is a number and a date is text.
            config = get_loader("yaml")(path.read_text("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise KvpopError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        except (yaml.YAMLError, ValueError) as error:
            raise KvpopError(f"{path} is not YAML with a key for each setting: {headline(error)}") from error
        if not isinstance(config, dict):
            raise KvpopError(f"{path} has no settings. Write each as `name: value`.")
        if "base" not in config or not self._holds(path):
            return config
        merged = self.read(path.parent / config.pop("base"))
        for key, value in config.items():
            merged[key] = merged.get(key, {}) | value if isinstance(value, dict) else value
        return merged

    def as_argument(self, name: str | os.PathLike[str]) -> str:
        """Return what a parser's `--config` takes: a user's file by its path, and one of these as JSON."""
        path = self.locate(name)
        return json.dumps(self.read(path)) if self._holds(path) else str(path)

    def _holds(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.folder.resolve())


PRESETS = NamedConfigs("preset", Path(__file__).parent / "presets")
SUITES = NamedConfigs("suite", Path(__file__).parent / "suites")
