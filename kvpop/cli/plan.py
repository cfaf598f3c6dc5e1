"""`kvpop plan`."""

from kvpop.cli.options import parse
from kvpop.workflows.plan import Question, plan


def _command(model: str, *, json: bool = False) -> None:
    """What the command takes beside the `Question`.

    Args:
        model: A Hub id or a folder.
        json: Print the answer as JSON.
    """


SIGNATURES = (Question, _command)


def main(argv: list[str]) -> None:
    arguments = parse(SIGNATURES, "plan", argv)
    as_json = arguments.pop("json")
    answer = plan(**arguments)
    print(answer.to_json() if as_json else answer)
