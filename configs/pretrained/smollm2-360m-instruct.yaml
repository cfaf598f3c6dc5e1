# The scorers that ship as "pretrained" for the 360M model. Give the text with --data.train.
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  budget: 256
  window: 32
  # At this length the KL stage would take a CPU hours.
  kl_weight: 0
  calibration_documents: 4
  activation_checkpointing: true
  keep_features: runs/features
data:
  length: 4096
  train_limit: 28
  validation: builtin:held-out
  validation_limit: 1
trainer:
  default_root_dir: runs/smollm2-360m-pretrained
  max_steps: 200
  val_check_interval: 200
  devices: 1
checkpoint_every: 8
