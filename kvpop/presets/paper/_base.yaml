# The paper's training, on 8 GPUs, which its scorers and its baselines share.
# docs/how-to/reproduce-the-papers.md has the settings that are ours.
model:
  name: Qwen/Qwen3-4B-Instruct-2507
  budget: 4096
  sinks: 4
  window: 256
  backbone: full
  backbone_lr: 8.0e-5
  warmup_steps: 100
  weight_decay: 1.0e-4
  activation_checkpointing: true
data:
  train: hf:nvidia/Nemotron-Math-v2@high_part00[:300000]
  validation_fraction: 0.002
  validation_limit: 64
  length: 16384
  packing: true
  facts: 0
  batch_size: 1
trainer:
  max_steps: 2000
  accelerator: cuda
  devices: 8
  strategy: fsdp2
  precision: bf16-mixed
  accumulate_grad_batches: 16  # 128 sequences a step
  val_check_interval: 1600  # in batches: every 100 steps
  gradient_clip_val: 1.0
checkpoint_every: 50
