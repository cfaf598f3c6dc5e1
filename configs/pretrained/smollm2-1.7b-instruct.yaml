# The scorers that ship as "pretrained" for the 1.7B model. Give the text with --data.train.
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  budget: 256
  window: 32
  # At this size the KL stage would take a CPU hours.
  kl_weight: 0
  calibration_documents: 3
  activation_checkpointing: true
  keep_features: runs/features
data:
  length: 2048
  train_limit: 24
  validation: builtin:held-out
  validation_limit: 1
trainer:
  default_root_dir: runs/smollm2-1.7b-pretrained
  max_steps: 200
  val_check_interval: 200
  devices: 1
checkpoint_every: 8
