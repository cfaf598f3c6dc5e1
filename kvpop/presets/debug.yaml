# A tiny random model on built-in text: checks an installation in seconds, with no download.
model:
  name: tiny:llama
  budget: 64
  window: 8
  scorer_width: 16
  memory_width: 8
  calibration_documents: 2
  warmup_steps: 2
data:
  train: builtin:docs
  length: 192
  train_limit: 32
  validation_limit: 4
trainer:
  default_root_dir: runs/debug
  max_steps: 20
  val_check_interval: 10
  devices: 1
