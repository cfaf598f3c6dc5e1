# DMS on the paper's training. It has no hard budget: it learns to evict 1 - budget/length of a document.
base: ../paper/_base.yaml
model:
  scorer: dms
  scorer_lr: 2.0e-6  # not tuned
trainer:
  default_root_dir: runs/qwen3-4b-75-dms
