"""Attention over lifetimes, with its log-sum-exp and soft gates."""
