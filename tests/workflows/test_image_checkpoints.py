"""Checkpoints that also read images work for text, by name and as loaded models."""

import math

import pytest
import torch
from families import VISION, saved_image_model
from support import assert_close, greedy, tokens

import kvpop
from kvpop.hf.head import OutputHead

TEXTS = [{"text": " ".join(str(row * step**2) for step in range(30))} for row in range(1, 9)]
CACHE = {"budget": 24, "window": 8}
RECIPE = {"calibration_documents": 1, "warmup_steps": 1, "kl_stage": 0.5, "validation_limit": 1}
TRAINER = {"max_steps": 2, "accelerator": "cpu", "devices": 1, "enable_progress_bar": False}


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("family", VISION)
def test_plan_fit_eval_and_attach(family, by_name, tmp_path):
    model, folder = saved_image_model(family, tmp_path / "model")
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


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
@torch.no_grad()
def test_losses_use_the_models_own_logits(family, tmp_path):
    model, _ = saved_image_model(family, tmp_path, final_logit_softcapping=0.1)
    output = model(tokens(9), output_hidden_states=True)
    assert_close(
        OutputHead.of(model).log_probs(output.hidden_states[-1][0]), output.logits[0].log_softmax(-1)
    )
