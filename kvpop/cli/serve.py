"""`kvpop serve`."""

import argparse
from dataclasses import Field, fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kvpop.cli.options import OneLineErrors, meanings
from kvpop.errors import KvpopError
from kvpop.hf.chat_marks import ChatMarks
from kvpop.hf.models import load_tokenizer
from kvpop.policy.budget import SYSTEM
from kvpop.serving import check_plugin, check_vllm, opt_out_of_usage_stats
from kvpop.serving.offline import plain_refusals
from kvpop.serving.settings import ServerConfig


class _ServeParser(OneLineErrors, argparse.ArgumentParser):
    """It is plain argparse, since it must pass vLLM's options on."""


def parser_of_serve() -> argparse.ArgumentParser:
    parser = _ServeParser(
        prog="kvpop serve",
        usage="kvpop serve MODEL --policy POLICY [options] [vLLM's options]",
        description="Start vLLM's OpenAI-compatible server, with a fixed cache for each request. MODEL is a Hub id "
        "or a folder. Example: kvpop serve HuggingFaceTB/SmolLM2-135M-Instruct --policy pretrained",
        epilog="All other options go to vLLM, such as --port and --tensor-parallel-size. See `vllm serve --help`. "
        "The server listens on 127.0.0.1; --host 0.0.0.0 opens it to other machines.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    helps = meanings([ServerConfig])
    for field in sorted(fields(ServerConfig), key=lambda field: field.name != "policy"):
        # The seed is vLLM's own option.
        if field.name != "seed":
            # Our commands write an underscore where vLLM's write a dash.
            spellings = dict.fromkeys([f"--{field.name}", f"--{field.name.replace('_', '-')}"])
            parser.add_argument(*spellings, dest=field.name, help=helps[field.name], **_reading(field))
    return parser


def _reading(field: Field[Any]) -> dict[str, Any]:
    """Return how argparse reads a setting. `ServerConfig` checks the result."""
    if field.type is bool:
        return {"action": "store_true"}
    return {"required": True} if field.type is str else {"type": _number_or_truth}


def _number_or_truth(text: str) -> object:
    if text.isdecimal():
        return int(text)
    try:
        return TypeAdapter(bool).validate_python(text)
    except ValidationError:
        return text


def _check_template(arguments: argparse.Namespace) -> None:
    """Refuse a --chat-template in whose chats the server would not find the system message."""
    from vllm.renderers.chat_utils.chat_template import load_chat_template

    tokenizer = load_tokenizer(arguments.tokenizer or arguments.model_tag or arguments.model)
    own = ChatMarks.of(tokenizer)
    tokenizer.chat_template = load_chat_template(arguments.chat_template)
    given = ChatMarks.of(tokenizer)
    if (own.after_system, own.before_tools) != (given.after_system, given.before_tools):
        raise KvpopError(
            "--protect_prompt system goes by the tokenizer's own chat template, and --chat-template marks its messages "
            "otherwise. Save a tokenizer with that template, and give its folder as --tokenizer."
        )


def main(argv: list[str]) -> None:
    ours, theirs = parser_of_serve().parse_known_args(argv)
    check_vllm()
    opt_out_of_usage_stats()
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    check_plugin()
    command = ServeSubcommand()
    parser = FlexibleArgumentParser(prog="kvpop")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args(["serve", *theirs])
    if arguments.host is None:
        # vLLM would listen on every interface, with no key. Under --uds it ignores the host.
        arguments.host = "127.0.0.1"
    if arguments.config_format == "auto":
        # vLLM would prefer Mistral's own config, which does not name the model's family.
        arguments.config_format = "hf"
    with plain_refusals():
        settings = ServerConfig(**vars(ours), seed=arguments.seed or 0)
        if settings.protect_prompt == SYSTEM and arguments.chat_template:
            _check_template(arguments)
        arguments.hf_overrides = arguments.hf_overrides | settings.overrides()
        command.validate(arguments)
        command.cmd(arguments)
