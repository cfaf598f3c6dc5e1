# DMS on the paper's training. It has no hard budget: it learns to evict 1 - budget/length of a document.
base: ../paper/_base.yaml
model:
  name: Qwen/Qwen3-8B
  scorer: dms
  scorer_lr: 1.4e-6  # not tuned
trainer:
  default_root_dir: runs/qwen3-8b-75-dms
