"""The settings that decide what a run learns, by which stored runs are told apart."""

from collections.abc import Mapping
from typing import Any

# Chosen by hand: a setting that is renamed keeps its key here, and a new one is None for as long as it does nothing.
_DECIDING = {
    "model": """
        name budget allocation calibration_documents sinks window protect_prompt scorer hidden_state scorer_width
        memory_width memory_keys delayed_readout decay decay_unit decay_step init_from backbone lora_rank lora_alpha
        backbone_lr loss target_order score_weight dms_ramp lse loss_temperature margin_weight target_epsilon kl_weight
        kl_stage kl_lr_factor kl_top_k gate_temperature gate_budget scorer_lr warmup_steps weight_decay keep_features
        activation_checkpointing lifetime
    """,
    "data": "train validation validation_fraction length batch_size packing train_limit facts",
    "trainer": """
        accelerator strategy devices num_nodes precision fast_dev_run max_epochs min_epochs max_steps min_steps max_time
        limit_train_batches overfit_batches accumulate_grad_batches gradient_clip_val gradient_clip_algorithm
        deterministic benchmark
    """,
}


def describe_training(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return, for `digest`, those of a run's dotted `settings` that decide its scorers, given its seed and tokens."""
    names = [f"{section}.{key}" for section, keys in _DECIDING.items() for key in keys.split()]
    description = {name: settings.get(name) for name in names}
    if settings["model.scorer"] != "dms":
        description["model.dms_ramp"] = None
    if settings.get("model.lifetime") == "linear":
        description["model.lifetime"] = None
    return description
