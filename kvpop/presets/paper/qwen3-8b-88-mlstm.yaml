# The paper's mLSTM scorer at 88% compression, on 8 GPUs. docs/how-to/reproduce-the-papers.md has the settings that are ours.
model:
  name: Qwen/Qwen3-8B
  budget: 2048
  sinks: 4
  window: 256
  scorer: mlstm
  allocation: even
  hidden_state: false
  decay_unit: token
  loss: boundary
  target_order: 1
  lse: sparse
  scorer_lr: 1.0e-3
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
  default_root_dir: runs/qwen3-8b-88-mlstm
  max_steps: 2000
  accelerator: cuda
  devices: 8
  strategy: fsdp2
  precision: bf16-mixed
  accumulate_grad_batches: 16  # 128 sequences a step
  val_check_interval: 1600  # in batches: every 100 steps
  gradient_clip_val: 1.0
checkpoint_every: 50
