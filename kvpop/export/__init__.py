"""Trained scorers on disk."""

from kvpop.export.format import Export, ExportConfig, ModelIdentity, Tuning, read_export, write_export

__all__ = ["Export", "ExportConfig", "ModelIdentity", "Tuning", "read_export", "write_export"]
