# The scorers behind docs/results.md. Give the traces with --data.train and --data.validation.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  budget: 256
  window: 32
  lse: dense
  kl_weight: 0
  scorer_lr: 3.0e-3
  keep_features: runs/features
data:
  length: 1024
  train_limit: 96
  validation_limit: 8
trainer:
  default_root_dir: runs/smollm2-traces
  max_steps: 384
  val_check_interval: 384
  precision: 32-true
  devices: 1
