"""A user's `Policy` as the engine runs it, and what tells one from another."""

import hashlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from tokenize import TokenError
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from kvpop.errors import KvpopError
from kvpop.policy.base import Policy, Tokens
from kvpop.policy.budget import Budget
from kvpop.policy.evictor import Evictor, PolicyState
from kvpop.policy.padding import padded_tokens
from kvpop.policy.shape import ModelShape


class UserEvictor(Evictor):
    def __init__(self, policy: Policy) -> None:
        self.user_policy = policy
        self.budget = policy.budget
        self.sinks = policy.sinks
        self.window = policy.window
        self.protect_prompt = policy.protect_prompt
        self.reads_hidden = True
        # Now, since `score` may keep notes in its attributes.
        self._contents = _describe_contents(policy)

    def describe(self) -> dict[str, Any]:
        return {"name": type(self.user_policy).__name__}

    def contents(self) -> dict[str, str]:
        return self._contents

    def bind(self, shape: ModelShape, budget: Budget, seed: int, device: torch.device) -> None:
        self._layers = shape.layers
        self._largest = (shape.kv_heads, shape.head_dim)
        self._zeros = {name: zeros.to(device) for name, zeros in self.user_policy.state(shape).items()}
        if any(zeros.any() for zeros in self._zeros.values()):
            raise KvpopError(
                f"{type(self.user_policy).__name__}.state must return zeros: every request starts blank."
            )

    def new_state(self, batch: int) -> PolicyState:
        return {
            name: zeros.new_zeros(self._layers, batch, *zeros.shape) for name, zeros in self._zeros.items()
        }

    def prioritize(self, layers: list[Tokens], state: PolicyState) -> Tensor:
        layers = [padded_tokens(tokens, *self._largest) for tokens in layers]
        layers = [
            replace(tokens, state={name: tensor[index] for name, tensor in state.items()})
            for index, tokens in enumerate(layers)
        ]
        priorities = super().prioritize(layers, state)
        for name, before in state.items():
            after = torch.stack([tokens.state[name] for tokens in layers])
            if after.shape != before.shape:
                raise KvpopError(
                    f"{type(self.user_policy).__name__}.score gave its state {name!r} the shape "
                    f"{list(after.shape[1:])}. Keep it at {list(before.shape[1:])}."
                )
            state[name] = after.to(before.dtype)
        return priorities

    def score(self, tokens: Tokens) -> Tensor:
        scores = self.user_policy.score(tokens)
        if not isinstance(scores, Tensor) or scores.shape != tokens.positions.shape:
            got = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise KvpopError(
                f"{type(self.user_policy).__name__}.score must return a tensor of [batch, kv_heads, tokens] = "
                f"{list(tokens.positions.shape)}; got {got}."
            )
        return scores


def _describe_contents(policy: Policy) -> dict[str, str]:
    """Return checksums of its attributes, its captured variables, and its code where Python can find that."""
    own_classes = [kind for kind in type(policy).__mro__[:-1] if kind is not Policy]
    attributes: dict[str, Any] = {}
    for owner in (*reversed(own_classes), policy):
        attributes |= vars(owner)
    data = {
        name: value
        for name, value in attributes.items()
        # The defaults of `attach` are recorded as they take effect.
        if not (name.startswith("__") or name in vars(Policy))
        and (name in vars(policy) or not hasattr(value, "__get__"))
    }
    found = {"policy arguments": contents_digest(data)}
    with suppress(OSError, TypeError, TokenError):
        found["policy code"] = contents_digest(inspect.getsource(type(policy).score))
    if captured := _captured(own_classes):
        found["policy variables"] = contents_digest(captured)
    return found


def _captured(classes: list[type]) -> dict[str, Any]:
    """Return what their methods took from the function that made them. Only that tells a factory's classes apart."""
    methods = [each for kind in classes for each in vars(kind).values() if isinstance(each, FunctionType)]
    return {
        f"{method.__name__}.{name}": cell.cell_contents
        for method in methods
        for name, cell in zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
        # A list is where a method keeps its notes.
        if cell != CellType() and not isinstance(cell.cell_contents, type | list)
    }


def contents_digest(value: object) -> str:
    """Return a checksum of all the data that `value` holds. A user's objects have no description of their own.

    Saved caches hold it, so what it gives for a value must never change.
    """
    return hashlib.sha256(repr(_contents(value, ())).encode()).hexdigest()[:12]


def _contents(value: Any, inside: tuple[int, ...]) -> object:
    if id(value) in inside:
        return "a cycle"
    of = partial(_contents, inside=(*inside, id(value)))
    match value:
        case Tensor():
            return value.shape, of(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
        case nn.Module():
            return repr(value), of(value.state_dict())
        case numpy.ndarray():
            return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        case Mapping():
            return sorted(repr((of(key), of(item))) for key, item in value.items())
        case set() | frozenset():
            return sorted(repr(of(item)) for item in value)
        case list() | tuple():
            return list(map(of, value))
        case type() | ModuleType():
            return value.__name__
        case partial():
            return of((value.func, value.args, value.keywords))
        case MethodType():
            return of((value.__func__, value.__self__))
        case FunctionType():
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return of((value.__code__, value.__defaults__, captured))
        case CodeType():
            return of((value.co_code, value.co_consts, value.co_names))
    # One that describes itself, such as a logger, may also hold the whole program.
    if hasattr(value, "__dict__") and (is_dataclass(value) or type(value).__repr__ is object.__repr__):
        return type(value).__name__, of(vars(value))
    # An address says nothing about what an object holds.
    return repr(value).partition(" at 0x")[0]
