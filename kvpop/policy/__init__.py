"""What every policy shares: a budget, and the rule that turns priorities into lifetimes."""

from kvpop.policy.base import Policy, PolicyState, Tokens
from kvpop.policy.budget import Budget
from kvpop.policy.lifetimes import LayerRule
from kvpop.policy.shape import ModelShape

__all__ = ["Budget", "LayerRule", "ModelShape", "Policy", "PolicyState", "Tokens"]
