"""The folders in which earlier releases of `kvpop ablate` kept a variant's runs."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

FP32 = {"trainer.precision": "32-true"}

_SECTIONS = {
    "": "seed_everything checkpoint_every wandb",
    "model.": """
        name budget allocation calibration_documents sinks window protect_prompt scorer hidden_state scorer_width
        memory_width memory_keys delayed_readout decay decay_unit decay_step init_from backbone lora_rank lora_alpha
        backbone_lr loss target_order score_weight dms_ramp lse loss_temperature margin_weight target_epsilon kl_weight
        kl_stage kl_lr_factor kl_top_k gate_temperature gate_budget scorer_lr warmup_steps weight_decay keep_features
        activation_checkpointing
    """,
    "data.": "train validation validation_fraction length batch_size packing train_limit facts validation_limit",
    "trainer.": """
        accelerator strategy devices num_nodes precision fast_dev_run max_epochs min_epochs max_steps min_steps max_time
        limit_train_batches limit_val_batches limit_test_batches limit_predict_batches overfit_batches
        val_check_interval check_val_every_n_epoch num_sanity_val_steps log_every_n_steps enable_checkpointing
        enable_progress_bar enable_model_summary accumulate_grad_batches gradient_clip_val gradient_clip_algorithm
        deterministic benchmark inference_mode use_distributed_sampler detect_anomaly barebones sync_batchnorm
        reload_dataloaders_every_n_epochs enable_autolog_hparams model_registry
    """,
}
_HASHED = {prefix + key for prefix, keys in _SECTIONS.items() for key in keys.split()}


def earlier_digest(
    settings: Mapping[str, Any], deciding: Iterable[str], data: str, code: bytes | None
) -> str | None:
    """Return what ended the name of a variant's folder, or None if no earlier release could have trained it.

    Args:
        settings: The variant's, by dotted name.
        deciding: The names of those that have an effect on what it learns.
        data: The fingerprint of its training data.
        code: The file of its scorer, if that is the user's own.
    """
    if not _HASHED.issuperset(deciding):
        return None
    hashed = {name: value for name, value in settings.items() if name in _HASHED}
    # The first release had neither setting, and the next left each out while it changed nothing.
    if hashed["model.scorer"] != "dms":
        del hashed["model.dms_ramp"]
    if hashed["model.memory_keys"]:
        del hashed["model.memory_keys"]
    header: dict[str, Any] = {"settings": hashed, "data": data}
    if code is not None:
        header["code"] = code.hex()
    return hashlib.sha256(json.dumps(header, sort_keys=True).encode()).hexdigest()[:8]


def begun_in_fp32(
    variants: Mapping[str, Mapping[str, Any]], has_runs: Callable[[str, dict[str, Any]], bool]
) -> list[str]:
    """Return the variants that give no precision, if any has runs in 32-true, which was once the default on GPUs too.

    They all go on in it, so that no run is lost and they are compared alike.
    """
    undecided = [name for name, settings in variants.items() if settings["trainer.precision"] is None]
    begun = any(has_runs(name, {**variants[name], **FP32}) for name in undecided)
    return undecided if begun else []
