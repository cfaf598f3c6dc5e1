"""What a resumed run takes from its checkpoint, and what it may not change."""

from pathlib import Path
from typing import Any

from kvpop.errors import KvpopError

# They shape the saved weights, or only ever act on the first step.
_FIXED = (
    "scorer",
    "scorer_width",
    "memory_width",
    "memory_keys",
    "delayed_readout",
    "decay",
    "decay_step",
    "decay_unit",
    "hidden_state",
    "window",
    "backbone",
    "lora_rank",
    "lora_alpha",
    "init_from",
)
# What runs did before these settings existed, and so go on doing.
BEFORE_THEY_EXISTED: dict[str, Any] = {
    "data.train_pool": None,
    "model.dms_ramp": 0.0,
    "model.memory_keys": True,
}
# A class path in a stranger's checkpoint would be imported, so objects are never restored.
_PLAIN = (str, int, float, bool, type(None))
_NOT_RESTORED = ("config", "ckpt_path", "default_root_dir", "logger", "callbacks", "plugins", "profiler")


def plain_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The plain settings of a run's `config`, by dotted name."""
    settings: dict[str, Any] = {}
    for name, value in config.items():
        if name in ("model", "data", "trainer"):
            settings |= {f"{name}.{key}": item for key, item in plain_settings(value).items()}
        elif name.rpartition(".")[2] not in _NOT_RESTORED and _is_plain(name, value):
            settings[name] = value
    return settings


def saved_settings(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Without a scorer's class, which would be imported."""
    saved = BEFORE_THEY_EXISTED | plain_settings(checkpoint["kvpop"]["settings"])
    return {name: value for name, value in saved.items() if name != "model.scorer" or ":" not in str(value)}


def _is_plain(name: str, value: Any) -> bool:
    if name.endswith(("strategy", "accelerator")):
        return isinstance(value, str) and value.isidentifier()
    return all(isinstance(item, _PLAIN) for item in (value if isinstance(value, list) else [value]))


def check_settings(checkpoint: dict[str, Any], path: Path, settings: dict[str, Any]) -> None:
    """Every other setting takes effect from the first resumed step."""
    saved = BEFORE_THEY_EXISTED | checkpoint["kvpop"]["settings"]
    for name in (f"model.{name}" for name in _FIXED):
        if name in saved and settings[name] != saved[name]:
            raise KvpopError(
                f"{name} is {saved[name]} in {path}, and cannot become {settings[name]} on resuming. "
                "Give it as it was, or start a new run."
            )
    if checkpoint["kvpop"]["export"]["tuning"] != "frozen" and bool(settings["model.score_weight"]) != bool(
        saved["model.score_weight"]
    ):
        raise KvpopError(f"model.score_weight cannot move to or from 0 on resuming {path}. Start a new run.")
    if settings["trainer.max_steps"] < checkpoint["global_step"]:
        raise KvpopError(
            f"trainer.max_steps is below the {checkpoint['global_step']} steps of {path}. Raise it."
        )


def check_data(checkpoint: dict[str, Any], path: Path, settings: dict[str, Any], fingerprint: str) -> None:
    """Other data is fine when asked for; the same settings must still give the same tokens."""
    saved = checkpoint["kvpop"]["settings"]
    deciding = [name for name in saved if name.startswith("data.") or name in ("model.budget", "model.name")]
    if fingerprint != checkpoint["kvpop"]["data"] and all(settings[name] == saved[name] for name in deciding):
        raise KvpopError(
            f"The training data has changed since {path} was saved, so the run cannot go on exactly. "
            "Restore it, or give the new data under another name in data.train."
        )
