"""A function's signature and docstring as a command line."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Annotated, Any, NoReturn, TypeVar, get_args, get_origin

import docstring_parser
import yaml
from jsonargparse import ActionYesNo, ArgumentParser, Namespace, get_loader

from kvpop.cache_config import CacheConfig
from kvpop.errors import KvpopError
from kvpop.named_configs import NamedConfigs

Result = TypeVar("Result")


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


class _CommandParser(OneLineErrors, ArgumentParser):
    def parse_string(self, content: str, *args: Any, **kwargs: Any) -> Namespace:  # type: ignore[override]
        """Read a config, in which a flag that takes several values may have one, without a list around it."""
        several = {action.dest for action in self._actions if action.nargs == "+"}
        # The parser itself reports what is wrong with the YAML.
        with suppress(yaml.YAMLError):
            config = get_loader("yaml")(content)
            if not isinstance(config, dict):
                self.error("The config has no settings. Write each as `name: value`.")
            single = {key: [config[key]] for key in several if not isinstance(config.get(key), list | None)}
            if single:
                content = yaml.safe_dump(config | single, sort_keys=False)
        return super().parse_string(content, *args, **kwargs)


def run(function: Callable[..., Result], name: str, argv: list[str]) -> Result:
    return function(**parse([function], name, argv))


def parse(
    signatures: Sequence[Callable[..., Any]], name: str, argv: list[str], summary: str = ""
) -> dict[str, Any]:
    """Return the keyword arguments that `argv` gives."""
    parser = parser_of(signatures, name, summary)
    parsed = parser.parse_args(argv)
    arguments = {key: value for key, value in parsed.as_dict().items() if key != "config"}
    for parameter in _parameters(signatures):
        if parameter.annotation is CacheConfig:
            arguments[parameter.name] = CacheConfig.taken_from(arguments)
        elif arguments.get(parameter.name, "") is None and NoneType not in get_args(_kind_of(parameter)):
            # A config has the key, with nothing after it.
            arguments[parameter.name] = parser.get_default(parameter.name)
    return arguments


def parser_of(signatures: Sequence[Callable[..., Any]], name: str, summary: str = "") -> ArgumentParser:
    """Keyword-only parameters become flags, unless private; a list takes its items one after another."""
    description = summary or docstring_parser.parse(signatures[0].__doc__ or "").short_description
    parser = _CommandParser(prog=f"kvpop {name}", description=description)
    parser.add_argument("--config", action="config", help="A YAML file of these options. Later flags win.")
    add_options(parser, signatures)
    return parser


def add_options(parser: ArgumentParser, signatures: Sequence[Callable[..., Any]]) -> None:
    """A parameter that is a `CacheConfig` gives a flag for each of its settings."""
    helps = meanings(signatures)
    for parameter in _parameters(signatures):
        if parameter.annotation is CacheConfig:
            add_options(parser, [CacheConfig])
        elif not parameter.name.startswith("_"):
            _add_option(parser, parameter, helps[parameter.name])


def meanings(signatures: Sequence[Callable[..., Any]]) -> dict[str, str | None]:
    """Return what the docstrings say of each parameter. A class's include those of its bases."""
    documented = [base for each in signatures for base in reversed(getattr(each, "__mro__", [each]))]
    docstrings = [docstring_parser.parse(each.__doc__ or "") for each in documented]
    return {parameter.arg_name: parameter.description for each in docstrings for parameter in each.params}


def _parameters(signatures: Sequence[Callable[..., Any]]) -> list[inspect.Parameter]:
    return [parameter for each in signatures for parameter in inspect.signature(each).parameters.values()]


def _kind_of(parameter: inspect.Parameter) -> Any:
    """Return the type that a command line can give."""
    kind = parameter.annotation
    return get_args(kind)[1] if get_origin(kind) is Annotated else kind


def _add_option(parser: ArgumentParser, parameter: inspect.Parameter, meaning: str | None) -> None:
    kind = _kind_of(parameter)
    default = parameter.default
    options: dict[str, Any] = {"help": meaning, "type": kind}
    if get_origin(kind) in (list, Sequence):
        options.update(type=get_args(kind)[0], nargs="+")
        default = list(default) if isinstance(default, tuple) else default
    elif kind is bool:
        options = {"help": meaning, "action": ActionYesNo, "nargs": "?"}
    if parameter.kind is not parameter.KEYWORD_ONLY:
        parser.add_argument(parameter.name, **options)
    elif parameter.default is parameter.empty:
        parser.add_argument(f"--{parameter.name}", required=True, **options)
    else:
        parser.add_argument(f"--{parameter.name}", default=default, **options)


def configs_first(argv: list[str], named: NamedConfigs) -> list[str]:
    """Configs first, the `named` ones with their bases; then the flags, which win wherever they stood."""
    parser = argparse.ArgumentParser("kvpop", add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    known, flags = parser.parse_known_args(argv)
    return [*(f"--config={named.as_argument(name)}" for name in known.config), *flags]


def with_named_configs(argv: list[str], named: NamedConfigs) -> list[str]:
    """In the same order, but with each of the `named` configs by its file."""
    paths = named.paths
    words = [
        word for each in argv for word in (each.split("=", 1) if each.startswith("--config=") else [each])
    ]
    return [
        str(named.locate(word)) if before == "--config" and word in paths else word
        for before, word in zip(["", *words], words, strict=False)
    ]
