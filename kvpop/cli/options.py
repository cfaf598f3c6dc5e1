"""A function's signature and docstring as a command line."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn, get_args, get_origin

import docstring_parser
from jsonargparse import ActionYesNo, ArgumentParser

from kvpop.errors import KvpopError


class OneLineErrors:
    """For a parser: report the problem without the pages of usage."""

    prog: str

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise KvpopError(f"{message}\nSee `{self.prog} --help`.") from ex


class _Parser(OneLineErrors, ArgumentParser):
    pass


def run(function: Callable[..., None], name: str, argv: list[str]) -> None:
    """Keyword-only parameters become flags; a list takes its items one after another."""
    docstring = docstring_parser.parse(function.__doc__ or "")
    helps = {parameter.arg_name: parameter.description for parameter in docstring.params}
    parser = _Parser(prog=f"kvpop {name}", description=docstring.short_description)
    for parameter in inspect.signature(function).parameters.values():
        kind = parameter.annotation
        options: dict[str, Any] = {"help": helps[parameter.name], "type": kind}
        if get_origin(kind) is list:
            options.update(type=get_args(kind)[0], nargs="+")
        elif kind is bool:
            options = {"help": options["help"], "action": ActionYesNo, "nargs": "?"}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(parameter.name, **options)
        elif parameter.default is parameter.empty:
            parser.add_argument(f"--{parameter.name}", required=True, **options)
        else:
            parser.add_argument(f"--{parameter.name}", default=parameter.default, **options)
    function(**parser.parse_args(argv).as_dict())
