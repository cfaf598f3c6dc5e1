"""A function's signature and docstring as a command line."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_args, get_origin

import docstring_parser
from jsonargparse import ActionYesNo, ArgumentParser

from kvpop.errors import KvpopError


class OneLineErrors:
    """For a parser: report the problem without the pages of usage."""

    prog: str

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise KvpopError(f"{message}\nSee `{self.prog} --help`.") from ex

    def parse_args(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().parse_args(*args, **kwargs)  # type: ignore[misc]
        except UnicodeDecodeError as error:
            raise KvpopError("The file given to --config is not UTF-8 text. Save it as UTF-8.") from error


class _Parser(OneLineErrors, ArgumentParser):
    pass


def run(function: Callable[..., None], name: str, argv: list[str]) -> None:
    function(**parse(function, name, argv))


def parse(function: Callable[..., None], name: str, argv: list[str]) -> dict[str, Any]:
    """Keyword-only parameters become flags, unless private; a list takes its items one after another."""
    docstring = docstring_parser.parse(function.__doc__ or "")
    helps = {parameter.arg_name: parameter.description for parameter in docstring.params}
    parser = _Parser(prog=f"kvpop {name}", description=docstring.short_description)
    parser.add_argument("--config", action="config", help="A YAML file of these options. Later flags win.")
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name.startswith("_"):
            continue
        kind, default = parameter.annotation, parameter.default
        options: dict[str, Any] = {"help": helps[parameter.name], "type": kind}
        if get_origin(kind) in (list, Sequence):
            options.update(type=get_args(kind)[0], nargs="+")
            default = list(default) if isinstance(default, tuple) else default
        elif kind is bool:
            options = {"help": options["help"], "action": ActionYesNo, "nargs": "?"}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            parser.add_argument(parameter.name, **options)
        elif parameter.default is parameter.empty:
            parser.add_argument(f"--{parameter.name}", required=True, **options)
        else:
            parser.add_argument(f"--{parameter.name}", default=default, **options)
    return {key: value for key, value in parser.parse_args(argv).as_dict().items() if key != "config"}
