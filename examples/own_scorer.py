"""Train a scorer of your own under your own Trainer, on two CPU ranks. Usage: python own_scorer.py [MODEL]"""

import sys

import lightning
import torch

import kvpop


class Linear(kvpop.LayerScorer):
    def __init__(self, shape):
        super().__init__()
        self.linear = torch.nn.Linear(shape.hidden_size, shape.kv_heads)

    def forward(self, keys, values, hidden):
        return self.linear(hidden).mT


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    module = kvpop.ScorerTraining(name, scorer=Linear, budget=64, calibration_documents=2)
    trainer = lightning.Trainer(max_steps=20, accelerator="cpu", devices=2, strategy="ddp")
    trainer.fit(module, datamodule=kvpop.TextData("builtin:docs", length=256, validation_limit=4))
    scorers = module.export("own-scorers")

    if trainer.is_global_zero:
        model = module.model
        tokenizer = module.tokenizer
        print(kvpop.evaluate(model, scorers, data="builtin:held-out", length=256, limit=8))
        inputs = tokenizer("A Python generator is", return_tensors="pt").to(model.device)
        with kvpop.attach(model, scorers) as cache:
            output = model.generate(**inputs, **cache.as_argument(), max_new_tokens=100)
        print(tokenizer.decode(output[0]))
