"""`kvpop export`."""

from pathlib import Path

from kvpop.cli.options import run
from kvpop.export import write_export
from kvpop.train.checkpoint import LAST, export_of, read_checkpoint


def export(checkpoint: str, folder: str) -> None:
    """Turn a checkpoint into a folder of scorers that kvpop.attach loads.

    Args:
        checkpoint: A checkpoint from `kvpop fit`, or the folder of its run.
        folder: Where to write. An earlier export there is replaced.
    """
    path = Path(checkpoint)
    trained = export_of(read_checkpoint(path / LAST if path.is_dir() else path))
    write_export(trained, Path(folder))
    print(f"Exported {trained.config.scorer.kind} scorers for {trained.config.backbone.name} to {folder}")


def main(argv: list[str]) -> None:
    run(export, "export", argv)
