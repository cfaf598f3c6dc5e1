"""Policies that need no training, by name."""

import inspect
from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError

from kvpop.baselines.h2o import H2O
from kvpop.baselines.random import Random
from kvpop.baselines.rkv import RKV
from kvpop.baselines.snapkv import SnapKV
from kvpop.baselines.streaming import Recency, Streaming
from kvpop.baselines.tova import Tova
from kvpop.baselines.triattention import TriAttention
from kvpop.baselines.vase import Vase
from kvpop.errors import KvpopError
from kvpop.policy import Evictor

BASELINES: dict[str, type[Evictor]] = {
    "random": Random,
    "streaming": Streaming,
    "recency": Recency,
    "h2o": H2O,
    "tova": Tova,
    "snapkv": SnapKV,
    "rkv": RKV,
    "vase": Vase,
    "triattention": TriAttention,
}


def build_baseline(description: str, baselines: Mapping[str, type[Evictor]] = BASELINES) -> Evictor:
    """Build one from `NAME` or `NAME:OPTION=VALUE,OPTION=VALUE`."""
    name, _, text = description.partition(":")
    kind = baselines[name.lower()]
    signature = inspect.signature(kind)
    given = dict(option.partition("=")[::2] for option in text.split(",") if option)
    try:
        signature.bind(**given)
        options = {
            key: TypeAdapter(signature.parameters[key].annotation).validate_python(value)
            for key, value in given.items()
        }
    except (TypeError, ValidationError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        usage = ",".join(f"{key}=VALUE" for key in signature.parameters)
        advice = f"Write it as {name}:{usage}" if usage else f"{name} takes no options"
        raise KvpopError(f"Cannot use the policy {description!r}: {reason}. {advice}.") from error
    return kind(**options)
