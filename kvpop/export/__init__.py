"""Trained scorers on disk."""

from kvpop.export.format import Backbone, Export, ExportConfig, Tuning, read_export, write_export

__all__ = ["Backbone", "Export", "ExportConfig", "Tuning", "read_export", "write_export"]
