# Is the sparse pass's own LSE as good a normaliser as the exact one? Give --train and --validation.
fit:
  config: paper
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 128
    window: 16
    kl_weight: 0
    scorer_lr: 3.0e-3
  data: {length: 512, train_limit: 64, validation_limit: 1}
  trainer: {max_steps: 192, devices: 1}
seed: [0, 1, 2]
eval:
  length: 512
  limit: [20]
  protect_prompt: 24
variants:
  dense LSE: {model.lse: dense, model.keep_features: runs/features}
  sparse LSE: {model.lse: sparse}
output: runs/ablations/lse
