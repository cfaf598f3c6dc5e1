"""Measuring policies against the dense model."""
