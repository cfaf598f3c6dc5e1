"""Checkpoints that also read images work for text, by name and as loaded models."""

import math

import pytest
import torch
from support import assert_close, greedy, tokens
from transformers import AutoConfig, AutoModelForImageTextToText

import kvpop
from kvpop.hf.tiny import tiny_config, tiny_tokenizer

TEXTS = [{"text": " ".join(str(row * step**2) for step in range(30))} for row in range(1, 9)]
CACHE = {"budget": 24, "window": 8}
RECIPE = {"calibration_documents": 1, "warmup_steps": 1, "kl_stage": 0.5, "validation_limit": 1}
TRAINER = {"max_steps": 2, "accelerator": "cpu", "devices": 1, "enable_progress_bar": False}
VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "qwen3_5": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 1,
        "out_hidden_size": 64,
    },
}


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("family", VISION)
def test_plan_fit_eval_and_attach(family, by_name, tmp_path):
    text = tiny_config(f"{family}_text").to_dict()
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION[family])
    folder = tmp_path / "model"
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder)
    source = folder if by_name else model

    plan = kvpop.plan(source, length=200)
    assert plan.training_refusal is None and 0 < plan.shrinkable < 1
    run = kvpop.fit(source, TEXTS, length=64, **CACHE, **RECIPE, **TRAINER)
    assert 0 < run.measures["val/kl"] < math.inf
    scorers = run.export(tmp_path / "scorers")
    report = kvpop.evaluate(source, policy=scorers, data=TEXTS, length=64, limit=2, **CACHE)
    assert report.rows and all(math.isfinite(row.score) for row in report.rows)
    expected = greedy(model, None, tokens(40), 3)[1]
    with kvpop.attach(model, scorers, 200, bits=16) as cache:
        assert_close(greedy(model, cache, tokens(40), 3)[1], expected)
