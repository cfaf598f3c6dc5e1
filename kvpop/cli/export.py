"""`kvpop export`."""

from pathlib import Path

from kvpop.cli.options import run
from kvpop.export.hub import push_export
from kvpop.train.checkpoint import export_run


def export(checkpoint: str, folder: str, *, push: str = "", private: bool = True) -> None:
    """Turn a checkpoint into a folder of scorers that kvpop.attach loads.

    Args:
        checkpoint: A checkpoint from `kvpop fit`, or the folder of its run.
        folder: Where to write. An earlier export there is replaced.
        push: Also upload it to this Hub repository, such as you/scorers.
        private: Push only to a private repository. With false a public one is allowed, and a new one is public.
    """
    config = export_run(Path(checkpoint), Path(folder))
    kind = config.scorer.own or config.scorer.kind
    print(f"Exported {kind} scorers for {config.backbone.name} to {folder}")
    if push:
        print(f"Pushed to {push_export(Path(folder), push, private)}")


def main(argv: list[str]) -> None:
    run(export, "export", argv)
