# Scorers alone for an unchanged model, on one GPU. The schedule is a starting point; it was not tuned.
model:
  name: Qwen/Qwen3-4B-Instruct-2507
  budget: 4096
  sinks: 4
  window: 256
  scorer: mlp
  backbone: frozen
  warmup_steps: 20
  activation_checkpointing: true
data:
  train: hf:nvidia/Nemotron-Math-v2@high_part00[:8000]
  validation_fraction: 0.02
  validation_limit: 16
  length: 16384
  packing: true
  batch_size: 1
trainer:
  default_root_dir: runs/qwen3-4b-frozen
  max_steps: 500
  accelerator: cuda
  devices: 1
  precision: bf16-mixed
  accumulate_grad_batches: 4
  val_check_interval: 200  # in batches: every 50 steps
checkpoint_every: 25
