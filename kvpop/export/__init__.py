"""Trained scorers on disk."""

from kvpop.export.format import Export, ExportConfig, Tuning, read_export, write_export

__all__ = ["Export", "ExportConfig", "Tuning", "read_export", "write_export"]
