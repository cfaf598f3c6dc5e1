# The dms baseline of eval/results, with the backbone frozen like the scorers'. It learns to keep one token in
# eight, as they do at the length of that comparison.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  scorer: dms
  budget: 128
  scorer_lr: 2.0e-4
  score_weight: 3
  warmup_steps: 2
data:
  length: 1024
  train_limit: 45
  validation_limit: 1
trainer:
  default_root_dir: runs/smollm2-dms
  max_steps: 45
  val_check_interval: 45
  devices: 1
