"""The progress bar."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

_SHORT_NAMES = {
    "train/score_loss": "score",
    "train/kl": "kl",
    "val/kl": "val_kl",
    "tokens_per_second": "tok/s",
}


class StepBar(TQDMProgressBar):
    """One line for the whole run, which has steps but no epochs."""

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description("Training")

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        metrics = super().get_metrics(trainer, pl_module)
        return {short: metrics[name] for name, short in _SHORT_NAMES.items() if name in metrics}
