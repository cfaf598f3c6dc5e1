# The scorers that ship as "pretrained" for the 135M model. Give the text with --data.train.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  budget: 256
  window: 32
  # At this length the KL stage would take a CPU hours.
  kl_weight: 0
  calibration_documents: 8
  activation_checkpointing: true
  keep_features: runs/features
data:
  length: 8192
  train_limit: 40
  validation: builtin:held-out
  validation_limit: 1
trainer:
  default_root_dir: runs/smollm2-pretrained
  max_steps: 240
  val_check_interval: 240
  devices: 1
checkpoint_every: 8
