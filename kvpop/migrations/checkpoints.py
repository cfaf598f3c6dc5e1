"""Checkpoints of earlier releases."""

from collections.abc import Mapping
from typing import Any

# What runs did before these settings existed, and so go on doing.
_BEFORE_THEY_EXISTED: dict[str, Any] = {
    "data.train_pool": None,
    "model.dms_ramp": 0.0,
    "model.lifetime": "linear",
    "model.memory_keys": True,
}


def upgrade_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's settings, by dotted name, with those that its release did not have."""
    return {**_BEFORE_THEY_EXISTED, **settings}
