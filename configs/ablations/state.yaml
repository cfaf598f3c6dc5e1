# Does a memory help a scorer, once its bytes come out of the cache? Give --train and --validation.
fit:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 256
    calibration_documents: 4
    keep_features: runs/features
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
  mlp: {model.scorer: mlp}
  mlstm, delayed: {model.scorer: mlstm}
  mlstm, no delay: {model.scorer: mlstm, model.delayed_readout: false}
  mlstm, no keys: {model.scorer: mlstm, model.memory_keys: false}
  mlstm, no keys, small: {model.scorer: mlstm, model.memory_keys: false, model.memory_width: 8}
output: runs/ablations/state
