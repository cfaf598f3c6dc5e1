"""The glue to transformers."""
