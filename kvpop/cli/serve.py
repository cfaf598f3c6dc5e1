"""`kvpop serve`."""

import argparse

from pydantic import TypeAdapter

from kvpop.cli.options import OneLineErrors
from kvpop.serving import check_plugin, check_vllm, opt_out_of_usage_stats
from kvpop.serving.offline import plain_refusals
from kvpop.serving.settings import Settings


class _Parser(OneLineErrors, argparse.ArgumentParser):
    pass


def protection(text: str) -> bool | int:
    return int(text) if text.isdecimal() else TypeAdapter(bool).validate_python(text)


def parser_of_serve() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kvpop serve",
        usage="kvpop serve MODEL --policy POLICY [options] [vLLM's options]",
        description="Start vLLM's OpenAI-compatible server, with a fixed cache for each request. MODEL is a Hub id "
        "or a folder. Example: kvpop serve HuggingFaceTB/SmolLM2-135M-Instruct --policy pretrained",
        epilog="All other options go to vLLM, such as --port and --tensor-parallel-size. See `vllm serve --help`. "
        "The server listens on 127.0.0.1; --host 0.0.0.0 opens it to other machines.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )

    def add(name: str, help: str, **options: object) -> None:
        # Our commands write an underscore where vLLM's write a dash.
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        parser.add_argument(*spellings, dest=name, help=help, **options)  # type: ignore[arg-type]

    add(
        "policy",
        "What decides which tokens stay: pretrained, a folder or Hub id of scorers, a baseline, or FILE.py:CLASS.",
        required=True,
    )
    add(
        "budget",
        "How many tokens each attention head keeps, on average. Without this or --memory, an export takes the size "
        "that it records, and pretrained an eighth of the dense cache's bytes at its training length.",
        type=int,
    )
    add("sinks", "How many of the first tokens always stay.", type=int)
    add("window", "How many of the newest tokens always stay.", type=int)
    add("protect_prompt", "true keeps each request's prompt; a count keeps so many tokens.", type=protection)
    add("memory", "In place of a budget, the most that a request may take: bytes, or a size such as 6MB.")
    add(
        "bits",
        "16 stores keys and values in the model's dtype. 8 and 4 round them, so that more fit. By default "
        "16 with --budget, and 4 with --memory if the policy can take them. With neither, 4 for pretrained, and an "
        "export's own.",
        type=int,
    )
    add(
        "longest_prompt",
        "Where heads differ in slots: give each room for a protected prompt this long.",
        type=int,
    )
    add(
        "allow_other_weights",
        "Accept scorers trained for other weights of the same shape.",
        action="store_true",
    )
    return parser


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
        settings = Settings(**vars(ours), seed=arguments.seed or 0)
        arguments.hf_overrides = arguments.hf_overrides | settings.overrides()
        command.validate(arguments)
        command.cmd(arguments)
