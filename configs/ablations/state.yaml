# Does a memory help a scorer, once its bytes come out of the cache? The recipe is that of `kvpop fit MODEL`, at half
# of its length and documents. Give --train, from eval/quoting_text.py, and --validation.
fit:
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 128
    lifetime: exponential
    kl_weight: 0
    calibration_documents: 2
    keep_features: runs/features
  data: {length: 2048, train_limit: 8, facts: 0.25, validation_limit: 1}
  trainer: {max_steps: 96, devices: 1, precision: bf16-mixed}
seed: [0, 1]
eval:
  length: 2048
  last: 1024
  limit: [8]
  memory: [6MB]
  dtype: bfloat16
variants:
  mlp: {model.scorer: mlp}
  mlstm: {model.scorer: mlstm}
  mlstm, small: {model.scorer: mlstm, model.memory_keys: false, model.memory_width: 8}
output: runs/ablations/state
