"""Trained scorers on disk."""

from kvpop.export.format import Backbone, Export, ExportConfig, read_export, write_export

__all__ = ["Backbone", "Export", "ExportConfig", "read_export", "write_export"]
