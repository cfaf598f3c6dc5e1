# What does each part of the default recipe add, at twice the training length? Give --train and --validation.
fit:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 128
    calibration_documents: 6
    keep_features: runs/features
  data: {length: 512, train_limit: 32, validation_limit: 1}
  trainer: {max_steps: 120, devices: 1}
seed: [0]
eval:
  task: [kl, passcode]
  length: 1024
  limit: [kl=10, passcode=10]
  prompt_length: 64
variants:
  default: {}
  even budgets: {model.allocation: even}
  budgets by layer: {model.allocation: layer}
  keys and values: {model.hidden_state: false}
  boundary loss: {model.loss: boundary}
  mean target: {model.target_order: 1}
  no KL stage: {model.kl_weight: 0}
output: runs/ablations/recipe
