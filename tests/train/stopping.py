"""A callback that the tests of resuming hand to `kvpop fit`."""

import os

from lightning.pytorch import Callback


class Stop(Callback):
    def __init__(self, when: str):
        self.signal, self.rank, self.step = map(int, when.split(","))

    def on_before_backward(self, trainer, *_):
        if (trainer.global_rank, trainer.global_step) == (self.rank, self.step):
            os.kill(os.getpid(), self.signal)
