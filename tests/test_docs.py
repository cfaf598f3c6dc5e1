"""The manual's examples run, and its commands parse. A tiny model stands where they name a real one."""

import ast
import re
import runpy
import shlex
from importlib.util import find_spec
from pathlib import Path

import families
import pytest
import yaml
from support import untrained_export

from kvpop.cli.fit import parse_config
from kvpop.cli.main import main
from kvpop.cli.options import with_named_configs
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.models import load_model
from kvpop.hf.tiny import tiny_model, tiny_tokenizer
from kvpop.named_configs import PRESETS, SUITES
from kvpop.train.recipe import Recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference/generate.py"))
OTHER_PROGRAMS = {"curl", "kill", "source", "pip", "python3", "docker", "sbatch", "vllm"}
SHORTER = {
    r"max_steps=\d+": "max_steps=2",
    r"max_new_tokens=\d+": "max_new_tokens=4",
    r"max_kl=[\d.]+": "max_kl=9",
}


def blocks(page, *languages):
    return re.findall(rf"(?ms)^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(encoding="utf-8"))


def commands(page):
    typed = [line[2:] for block in blocks(page, "console") for line in block.splitlines() if line[:2] == "$ "]
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    parts = (shlex.split(part, comments=True) for line in typed + lines for part in line.split(" && "))
    return [[word for word in words if not re.match(r"[A-Z_]+=|&$", word)] for words in parts if words]


def having(find):
    return pytest.mark.parametrize("page", [page for page in PAGES if find(page)], ids=lambda page: page.stem)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A folder with the real model's name, and scorers for it as `pretrained`."""
    monkeypatch.chdir(tmp_path)
    tiny_model(head_dim=32).save_pretrained(DEFAULT_MODEL)
    tiny_tokenizer().save_pretrained(DEFAULT_MODEL)
    untrained_export(load_model(DEFAULT_MODEL), "mlp", tmp_path / "bundled/tiny")
    monkeypatch.setattr("kvpop.export.bundled.FOLDER", tmp_path / "bundled")


@having(lambda page: page.stem not in ("serving", "serve-an-agent") and blocks(page, "python"))
def test_the_python_examples_run_in_order(page, stand_in):
    names = {"__name__": "example"}
    for source in blocks(page, "python"):
        for pattern, shorter in SHORTER.items():
            source = re.sub(pattern, shorter, source)
        exec(compile(source, str(page), "exec"), names)
    assert "kvpop" in names


def test_the_servers_examples_name_its_settings():
    """`make test-vllm` runs them."""
    from kvpop.serving.settings import ServerConfig

    _, offline = map(ast.parse, blocks(ROOT / "docs/serving.md", "python"))
    assert ServerConfig.of_overrides(ast.literal_eval(offline.body[1].value)).budget == 256


@having(commands)
def test_the_commands_parse_and_name_what_exists(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    for program, *arguments in commands(page):
        if program == "kvpop":
            check_kvpop(*arguments)
        elif program == "make":
            assert f"\n{arguments[0]}:" in Path("Makefile").read_text()
        elif program == "python" and arguments[0] == "-m":
            assert find_spec(arguments[1])
        elif program.startswith("train/"):
            assert Path(program).is_file() and arguments[0] in PRESETS.paths
        else:
            assert (
                program in {*OTHER_PROGRAMS, "python"} or program.startswith(".") or Path(program).is_file()
            )
        for word in arguments:
            assert (
                not re.fullmatch(r"(eval|train|tests|configs|docker)/[\w./-]+", word) or Path(word).exists()
            )


def check_kvpop(command, *arguments):
    if command == "fit":
        with pytest.raises(SystemExit, match="0"):
            flags = ["--data.train" if word == "--data" else word for word in arguments]
            is_bare = not flags[0].startswith("-")
            parse_config([*flags[is_bare:], "--print_config"])
    elif command == "serve":
        _, theirs = REFERENCE["parser_for"](command).parse_known_args(arguments)
        assert {word for word in theirs if word[:2] == "--"} <= {
            "--host",
            "--kv-cache-memory-bytes",
            "--enforce-eager",
            "--enable-auto-tool-choice",
            "--tool-call-parser",
        }
    else:
        REFERENCE["parser_for"](command).parse_args(with_named_configs(list(arguments), SUITES))


@pytest.mark.parametrize(
    ("page", "printed"), [("README.md", "On kl at budget"), ("docs/tutorial.md", "They were tried on")]
)
def test_the_first_commands_of_a_new_user_run(page, printed, stand_in, capsys):
    for program, command, *arguments in commands(ROOT / page):
        if program == "kvpop" and command != "serve":
            shorter = {
                "fit": ["--trainer.max_steps=2", "--data.length=256", "--model.calibration_documents=1"],
                "eval": ["--limit=2"],
                "generate": ["--max_new_tokens=4"],
            }
            main([command, *arguments, *shorter.get(command, [])])
    assert printed in capsys.readouterr().out


def test_the_references_are_those_of_the_code():
    for name, text in REFERENCE["pages"]().items():
        assert (ROOT / "docs/reference" / name).read_text(encoding="utf-8") == text, "Run `make docs`."
    (example,) = blocks(ROOT / "docs/reference/config.md", "yaml")
    assert Recipe(**yaml.safe_load(example)["model"]).budget == 256


@pytest.mark.parametrize("page", PAGES[:2], ids=lambda page: page.stem)
def test_links_outside_the_site_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)", page.read_text(encoding="utf-8"))
    assert links and [link for link in links if not (ROOT / link).exists()] == []


def test_the_table_of_families_is_that_of_the_tests():
    assert families.TABLE.read_text() == families.page(), "Run `python tests/families.py`."
