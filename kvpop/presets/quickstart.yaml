# Scorers for a real model in a few minutes on a laptop, from text that every Python installation has.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  budget: 128
  window: 32
  calibration_documents: 6
  keep_features: runs/features
data:
  train: [builtin:docs, builtin:code]
  validation: builtin:held-out
  length: 512
  train_limit: 40
  validation_limit: 4
trainer:
  default_root_dir: runs/quickstart
  max_steps: 160
  val_check_interval: 160
  devices: 1
