# The dms baseline of eval/results, with the backbone frozen like the scorers'. Train one for each budget.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  scorer: dms
  budget: 128
  window: 16
  scorer_lr: 2.0e-4
  score_weight: 3
  warmup_steps: 2
data:
  length: 512
  facts: 0
  train_limit: 64
  validation_limit: 2
trainer:
  default_root_dir: runs/smollm2-dms
  max_steps: 32
  val_check_interval: 32
  devices: 1
