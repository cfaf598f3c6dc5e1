"""The precision of a run that was given none."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import rank_zero_info

from kvpop.hf.models import usual_dtype


class UsualPrecision(Callback):
    """Starts a run in bf16-mixed if all its GPUs have bf16, and notes the precision in the module's config.

    It is a callback because asking a GPU starts CUDA, after which a notebook could not fork its ranks.
    """

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        strategy = trainer.strategy
        saved = module.config.resumes
        has_saved_precision = saved is not None and saved.precision is not None
        if not has_saved_precision and type(strategy.precision_plugin) is not Precision:
            return  # The user chose it through a plugin.
        dtype = usual_dtype(strategy.root_device)
        all_have_bf16 = strategy.reduce_boolean_decision(dtype == torch.bfloat16)
        any_is_too_old = strategy.reduce_boolean_decision(dtype == torch.float16, all=False)
        if all_have_bf16 and not module.resumes:
            strategy.precision_plugin = MixedPrecision("bf16-mixed", "cuda")
            rank_zero_info("Training in bf16-mixed. For fp32, set trainer.precision to 32-true.")
        elif any_is_too_old and trainer.precision == "bf16-mixed":
            strategy.precision_plugin = Precision()
            rank_zero_info("This run was in bf16-mixed. It goes on in 32-true, since a GPU here has no bf16.")
        module.config = replace(
            module.config, trainer=module.config.trainer | {"precision": trainer.precision}
        )
