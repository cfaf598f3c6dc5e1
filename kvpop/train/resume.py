"""What a resumed run takes from its checkpoint, and what it may not change."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from kvpop.errors import KvpopError
from kvpop.export import ExportConfig
from kvpop.migrations.checkpoints import upgrade_settings
from kvpop.policy import ModelIdentity
from kvpop.train.checkpoint import LAST, read_checkpoint
from kvpop.train.description import describe_training

# They shape the saved weights, or only ever act on the first step.
_FIXED = (
    "model.scorer",
    "model.scorer_width",
    "model.memory_width",
    "model.memory_keys",
    "model.delayed_readout",
    "model.lifetime",
    "model.decay",
    "model.decay_step",
    "model.decay_unit",
    "model.hidden_state",
    "model.window",
    "model.backbone",
    "model.lora_rank",
    "model.lora_alpha",
    "model.init_from",
)
# They say where and for how long a run works. The model and the text are compared by their contents.
_FREE_WHEN_FINISHED = (
    "model.name",
    "model.activation_checkpointing",
    "data.train",
    "trainer.accelerator",
    "trainer.strategy",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.max_time",
)
# A class path in a stranger's checkpoint would be imported, so objects are never restored.
_PLAIN = (str, int, float, bool, type(None))
_NOT_RESTORED = ("config", "ckpt_path", "default_root_dir", "logger", "callbacks", "plugins", "profiler")


@dataclass(frozen=True)
class SavedRun:
    """Says what run a checkpoint is of, and refuses to go on with it as another."""

    path: Path
    step: int
    settings: dict[str, Any]
    """By dotted name."""
    data_fingerprint: str
    export: ExportConfig
    scorer_code: str | None
    """A digest of the user's own scorer, if the checkpoint has one."""

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any], path: Path) -> "SavedRun":
        record = checkpoint["kvpop"]
        return cls(
            path=path,
            step=checkpoint["global_step"],
            settings=upgrade_settings(record["settings"]),
            data_fingerprint=record["data"],
            export=ExportConfig.model_validate(record["export"]),
            scorer_code=record.get("scorer_code"),
        )

    @property
    def precision(self) -> str | None:
        """The precision that the run goes on in, if it is given none and its GPUs allow."""
        return self.settings.get("trainer.precision")

    def restored_settings(self) -> dict[str, Any]:
        """Return the settings that hold unless they are given again, but for the `precision`."""
        settings = plain_settings(self.settings)
        settings["trainer.default_root_dir"] = str(self.path.parent)
        settings.pop("trainer.precision", None)
        if ":" in str(settings.get("model.scorer")):
            # It names a class, which would be imported.
            del settings["model.scorer"]
        return settings

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Refuse settings that cannot change. Every other takes effect from the first resumed step."""
        for name in _FIXED:
            if name in self.settings and settings[name] != self.settings[name]:
                raise KvpopError(
                    f"{name} is {self.settings[name]} in {self.path}, and cannot become {settings[name]} on resuming. "
                    "Give it as it was, or start a new run."
                )
        had_score_loss = bool(self.settings["model.score_weight"])
        has_score_loss = bool(settings["model.score_weight"])
        if self.export.tuning != "frozen" and has_score_loss != had_score_loss:
            raise KvpopError(
                f"model.score_weight cannot move to or from 0 on resuming {self.path}. Start a new run."
            )
        if settings["trainer.max_steps"] < self.step:
            raise KvpopError(f"trainer.max_steps is below the {self.step} steps of {self.path}. Raise it.")

    def check_data(self, settings: Mapping[str, Any], fingerprint: str) -> None:
        """Refuse other tokens under the same settings. Other data is fine when it is asked for."""
        deciding = [
            "model.budget",
            "model.name",
            *(name for name in self.settings if name.startswith("data.")),
        ]
        same_settings = all(settings.get(name) == self.settings.get(name) for name in deciding)
        if same_settings and fingerprint != self.data_fingerprint:
            raise KvpopError(
                f"The training data has changed since {self.path} was saved, so the run cannot go on exactly. "
                "Restore it, or give the new data under another name in data.train."
            )

    def check_unchanged(self, settings: Mapping[str, Any], fingerprint: str) -> None:
        """Refuse settings or data that would train other scorers, for a run that has no step left to apply them in."""
        asked = dict(settings)
        # Without one, a run goes on in its own.
        asked["trainer.precision"] = settings.get("trainer.precision") or self.precision
        changes = [
            f"{name} {self.settings[name]}, not {asked.get(name)}"
            for name in ["seed_everything", *describe_training(settings)]
            if name in self.settings and name not in _FREE_WHEN_FINISHED
            if asked.get(name) != self.settings[name]
        ]
        if fingerprint != self.data_fingerprint:
            changes.append("other text")
        if changes:
            raise KvpopError(
                f"The run in {self.path} has finished, and was trained with {'; '.join(changes)}. "
                "Leave out ckpt_path to start a new run, or raise trainer.max_steps to train this one further."
            )

    def check_scorer_code(self, code: str, max_steps: int) -> None:
        """Refuse an edited scorer for a run that has no step left in which to train it."""
        if self.step == max_steps and self.scorer_code not in (None, code):
            raise KvpopError(
                f"The run in {self.path} has finished, and its scorer's code has changed since. "
                "Leave out ckpt_path to start a new run."
            )

    def check_model(self, identity: ModelIdentity) -> None:
        """Refuse other backbone weights."""
        if reason := self.export.backbone.incompatibility(identity):
            raise KvpopError(
                f"The checkpoint was trained for {self.export.backbone}, and model.name is now "
                f"{identity}: {reason}. Resume with the same weights, or start a new run."
            )


def find_saved_run(ckpt_path: str, root: Path) -> SavedRun | None:
    """Read the run that `ckpt_path` names, if it names one. `last` is the one in the folder `root`."""
    if not ckpt_path:
        return None
    path = root / LAST if ckpt_path == "last" else Path(ckpt_path)
    if ckpt_path == "last" and not path.exists():
        rank_zero_info(f"There is no {path} yet, so training starts at step 0.")
        return None
    return SavedRun.of(read_checkpoint(path), path)


def plain_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep those of the dotted `settings` that are safe to store and to restore."""
    return {name: value for name, value in settings.items() if _is_plain(name, value)}


def _is_plain(name: str, value: Any) -> bool:
    if name.rpartition(".")[2] in _NOT_RESTORED:
        return False
    if name.endswith(("strategy", "accelerator")):
        return isinstance(value, str) and value.isidentifier()
    items = value if isinstance(value, list) else [value]
    return all(isinstance(item, _PLAIN) for item in items)
