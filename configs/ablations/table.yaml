# The two scorers in the table of all policies. Give --train and --validation.
fit:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 256
    calibration_documents: 4
    keep_features: runs/features
  data: {length: 1024, train_limit: 45, validation_limit: 1}
  trainer: {max_steps: 100, devices: 1}
seed: [0]
eval:
  length: 2048
  last: 1024
  limit: [10]
  memory: [12MB]
  bits: [16]
  prompt_length: 64
variants:
  mlp: {model.scorer: mlp}
  mlstm, delayed: {model.scorer: mlstm}
output: runs/ablations/table
