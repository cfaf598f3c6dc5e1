# The paper's MLP scorer at 75% compression.
base: _base.yaml
model:
  scorer: mlp
  allocation: even
  hidden_state: false
  decay_unit: token
  loss: boundary
  target_order: 1
  lse: sparse
  scorer_lr: 1.0e-3
trainer:
  default_root_dir: runs/qwen3-4b-75-mlp
