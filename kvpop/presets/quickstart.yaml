# Scorers for a real model in a few minutes on a laptop, from text that every Python installation has.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  budget: 128
  window: 32
  lse: dense
  kl_weight: 0
  scorer_lr: 3.0e-3
  keep_features: runs/features
data:
  train: [builtin:docs, builtin:code]
  validation: builtin:held-out
  length: 512
  train_limit: 64
  validation_limit: 4
trainer:
  default_root_dir: runs/quickstart
  max_steps: 256
  val_check_interval: 256
  devices: 1
