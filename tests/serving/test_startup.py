"""What `kvpop serve` and our other commands tell vLLM, seen just before it would start."""

import os

import pytest
from serving.harness import engine, needs_vllm

from kvpop import KvpopError
from kvpop.cli.main import main
from kvpop.serving.settings import ServerConfig

pytestmark = needs_vllm
STREAMING = {"policy": "streaming", "budget": 256}


@pytest.fixture
def serve(llama, monkeypatch):
    """Runs `kvpop serve`, and returns the arguments that vLLM's server would get. No server starts."""
    from vllm.entrypoints.cli.serve import ServeSubcommand

    given = []
    monkeypatch.setattr(ServeSubcommand, "cmd", staticmethod(given.append))
    # The command sets variables for its workers.
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def serve(*options):
        main(["serve", llama[1], "--policy", "streaming", "--budget", "256", *options])
        return given.pop()

    return serve


def test_the_server_is_local_unless_told_otherwise(serve):
    assert serve().host == "127.0.0.1"
    assert serve("--host", "0.0.0.0").host == "0.0.0.0"


def test_bits_are_passed_on_only_when_given(serve):
    assert "bits" not in serve().hf_overrides["kvpop"]
    assert serve("--bits", "8").hf_overrides["kvpop"]["bits"] == 8


def test_the_server_sends_no_usage_statistics_unless_asked_to(serve):
    from vllm import envs

    read = envs.environment_variables["VLLM_NO_USAGE_STATS"]
    del os.environ["VLLM_NO_USAGE_STATS"]
    serve()
    assert read()
    os.environ["VLLM_NO_USAGE_STATS"] = "0"
    serve()
    assert not read()


def test_the_engines_of_our_commands_send_no_usage_statistics(llama, monkeypatch):
    from vllm import envs

    def report(*_, **__):
        raise RuntimeError(f"opted out: {envs.environment_variables['VLLM_NO_USAGE_STATS']()}")

    monkeypatch.setattr("vllm.LLM", report)
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")
    with pytest.raises(KvpopError, match="opted out: True"), engine(llama[1], None):
        pass


def test_breakable_graphs_are_refused(llama, monkeypatch):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", "1")
    with pytest.raises(KvpopError, match="VLLM_USE_BREAKABLE_CUDAGRAPH=0"), engine(llama[1], STREAMING):
        pass


def test_a_cache_in_the_models_own_dtype_is_no_conflict(llama):
    from vllm.engine.arg_utils import EngineArgs

    overrides = ServerConfig(**STREAMING).overrides()
    arguments = EngineArgs(llama[1], dtype="bfloat16", kv_cache_dtype="bfloat16", hf_overrides=overrides)
    assert arguments.create_engine_config().cache_config.cache_dtype == "auto"


def test_recurrent_operators_stay_outside_the_graphs_with_ours(llama):
    from vllm.engine.arg_utils import EngineArgs

    config = EngineArgs(llama[1], hf_overrides=ServerConfig(**STREAMING).overrides()).create_engine_config()
    assert {"kvpop::serve", "vllm::mamba_mixer2"} <= set(config.compilation_config.splitting_ops)
    assert config.cache_config.enable_prefix_caching
    assert config.model_config.hf_config.architectures == ["KvpopForCausalLM", "LlamaForCausalLM"]


def test_a_template_whose_system_message_would_not_be_found_is_refused(serve, llama, capsys):
    assert serve("--protect_prompt", "system", "--chat-template", f"{llama[1]}/chat_template.jinja")
    other = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}assistant:"
    with pytest.raises(SystemExit, match="2"):
        serve("--protect_prompt", "system", "--chat-template", other)
    assert "--tokenizer" in capsys.readouterr().err
