"""Policies that need no training, by name."""

from kvpop.baselines.random import Random
from kvpop.baselines.streaming import Recency, Streaming
from kvpop.policy import Policy

BASELINES: dict[str, type[Policy]] = {"random": Random, "streaming": Streaming, "recency": Recency}
