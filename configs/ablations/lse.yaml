# Does the training target need the dense model's normaliser (LSE), or will the sparse pass's own do?
# Give --train and --validation.
fit:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 256
    calibration_documents: 4
  data: {length: 1024, train_limit: 45, validation_limit: 1}
  trainer: {max_steps: 100, devices: 1}
seed: [0, 1, 2]
eval:
  length: 2048
  last: 1024
  limit: [10]
  memory: [12MB]
  bits: [16]
  prompt_length: 64
variants:
  dense LSE: {model.lse: dense, model.keep_features: runs/features}
  sparse LSE: {model.lse: sparse}
output: runs/ablations/lse
