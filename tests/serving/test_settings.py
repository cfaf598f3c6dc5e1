"""What is decided before vLLM is needed."""

import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from serving.harness import UNEVEN
from support import BUDGET, attach, tokens, untrained_export

from kvpop import KvpopError
from kvpop.cli.main import main
from kvpop.hf.tiny import tiny_config, tiny_model
from kvpop.policy import Allocation
from kvpop.serving import TESTED_VLLM
from kvpop.serving.settings import ServerConfig, Service


@pytest.fixture
def uneven(tmp_path):
    return str(untrained_export(tiny_model(), "mlstm", tmp_path, Allocation.of(UNEVEN)))


def test_the_extra_installs_the_tested_release():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm=={TESTED_VLLM}"]


def test_a_page_is_what_attach_holds_and_ranks_share_its_slots(uneven):
    model, service = tiny_model(), Service(ServerConfig(policy=uneven), tiny_config("llama"), torch.float32)
    with attach(model, uneven) as cache:
        cache.prefill(tokens(5))
    whole = service.layout()
    assert whole.nbytes == cache.nbytes - 6 * 8
    for ranks in (2, 4):
        parts = [service.layout(rank, ranks).sizes for rank in range(0, ranks, ranks // 2)]
        assert [first + second for first, second in zip(*parts, strict=True)] == whole.sizes


def test_all_ranks_score_a_layer_if_one_must(tmp_path):
    model = tiny_model("mistral", sliding_window=BUDGET + 4)
    export = untrained_export(model, "mlp", tmp_path, Allocation.of(UNEVEN))
    service = Service(ServerConfig(policy=str(export)), model.config, torch.float32)
    smallest_heads = [min(sizes) for rank in range(2) for sizes in service.layout(rank, 2).sizes]
    assert BUDGET + 4 in smallest_heads
    assert [rule.is_scored for rule in service.rules] == [True, True]


def test_a_protected_prompt_must_fit_the_smallest_head(uneven):
    service = Service(ServerConfig(policy=uneven, protect_prompt=True), tiny_config("llama"), torch.float32)
    service.check_prompt([5] * 12)
    with pytest.raises(KvpopError, match=r"room for 12 .* has 13.*--longest_prompt"):
        service.check_prompt([5] * 13)
    Service(
        ServerConfig(policy=uneven, protect_prompt=True, longest_prompt=22),
        tiny_config("llama"),
        torch.float32,
    ).check_prompt([5] * 22)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (None, "must be such as"),
        ({"policy": "streaming", "buget": 64}, "no setting .buget"),
        ({"policy": "streaming", "budget": True}, "budget must be a whole number"),
        ({"policy": "streaming"}, "no budget"),
        ({"policy": "pretrained"}, "has scorers for .*HuggingFaceTB"),
        ({"policy": "oracle", "budget": 64}, "Unknown policy"),
        ({"policy": str(Path(__file__).parents[1] / "fixtures/cache-v1/dms")}, "no fixed size"),
        ({"policy": "streaming", "budget": 64, "longest_prompt": 9}, "protect_prompt"),
        ({"policy": "random", "budget": 64, "longest_prompt": 33}, "does not fit"),
    ],
)
def test_bad_settings_are_refused(given, cause):
    with pytest.raises(KvpopError, match=cause):
        Service(
            ServerConfig.of_overrides({"kvpop": given} if given else {}), tiny_config("llama"), torch.float32
        )


@pytest.mark.skipif(find_spec("vllm") is not None, reason="vLLM is installed")
@pytest.mark.parametrize(
    "command", ["serve tiny:llama --policy streaming", "bench --model tiny:llama --only serving"]
)
def test_without_vllm_a_command_says_how_to_get_it(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert "pip install vllm==" in capsys.readouterr().err
