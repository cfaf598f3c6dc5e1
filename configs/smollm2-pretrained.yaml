# The scorers that ship as "pretrained": the default recipe on a mix of text. Give the text with --data.train.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  budget: 256
  window: 32
  keep_features: runs/features
data:
  length: 2048
  train_limit: 64
  validation: builtin:held-out
  validation_limit: 1
trainer:
  default_root_dir: runs/smollm2-pretrained
  max_steps: 320
  val_check_interval: 320
  devices: 1
checkpoint_every: 16
