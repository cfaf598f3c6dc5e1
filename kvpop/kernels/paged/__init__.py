"""Eviction and attention inside pages: for a decoding step, and for a chunk of any length."""
