"""What every policy shares: a budget, and the rule that turns priorities into lifetimes."""

from kvpop.policy.allocation import EVEN, Allocation, Shares
from kvpop.policy.base import Policy, Tokens
from kvpop.policy.budget import Budget
from kvpop.policy.evictor import Eviction, Evictor, FlatTokens, PolicyState
from kvpop.policy.identity import ModelIdentity
from kvpop.policy.rounds import CachedTokens, RoundPolicy
from kvpop.policy.rule import LayerRule
from kvpop.policy.shape import Heads, LinearState, ModelShape
from kvpop.policy.sizes import parse_bytes

__all__ = [
    "EVEN",
    "Allocation",
    "Budget",
    "CachedTokens",
    "Eviction",
    "Evictor",
    "FlatTokens",
    "Heads",
    "LayerRule",
    "LinearState",
    "ModelIdentity",
    "ModelShape",
    "Policy",
    "PolicyState",
    "RoundPolicy",
    "Shares",
    "Tokens",
    "parse_bytes",
]
