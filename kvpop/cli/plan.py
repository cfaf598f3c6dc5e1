"""`kvpop plan`."""

from kvpop.cli.options import parse
from kvpop.workflows.plan import Question, plan


def _subject(model: str) -> None:
    """The one argument without a flag.

    Args:
        model: A Hub id or a folder.
    """


SIGNATURES = (Question, _subject)


def main(argv: list[str]) -> None:
    print(plan(**parse(SIGNATURES, "plan", argv)))
