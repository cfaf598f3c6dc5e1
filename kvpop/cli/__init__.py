"""The `kvpop` command."""
