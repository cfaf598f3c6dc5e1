"""Scorers are better than untrained ones. Those would beat `random` too, through the sharing of slots alone."""

import pytest
from huggingface_hub import try_to_load_from_cache

import kvpop

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_default_recipe_learns():
    def measures(**settings):
        sizes = {"budget": 32, "window": 8, "length": 160, "train_limit": 64, "validation_limit": 12}
        trainer = {"seed": 0, "accelerator": "cpu", "devices": 1, "enable_progress_bar": False}
        run = kvpop.fit(
            "tiny:llama", "builtin:docs", validation="builtin:held-out", **sizes | trainer | settings
        )
        return run.measures

    untrained = measures(max_steps=2, scorer_lr=0)
    trained = measures(max_steps=150)
    assert trained["val/recall"] > 1.25 * untrained["val/recall"]
    assert trained["val/kl"] < 0.93 * untrained["val/kl"]


@pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str),
    reason=f"needs {SMOLLM2}, which `make test` downloads",
)
def test_the_shipped_scorers_halve_the_kl_of_random_eviction_in_the_same_slots():
    report = kvpop.evaluate(
        SMOLLM2,
        "pretrained",
        data="builtin:held-out",
        length=256,
        limit=3,
        budget=64,
        bits=16,
        protect_prompt=False,
        seed=0,
        device="cpu",
    )
    kl = {line.policy: line.score.value for line in report.summary.lines}
    assert kl["pretrained"] < 0.5 * kl["random"]
    assert kl["pretrained"] < 0.5 * kl["random@pretrained"]
