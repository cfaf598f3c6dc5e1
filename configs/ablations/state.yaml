# Does a memory help a scorer, once its bytes come out of the budget? Give --train and --validation.
fit:
  config: paper
  model:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    budget: 128
    window: 16
    kl_weight: 0
    scorer_lr: 3.0e-3
    lse: dense
    keep_features: runs/features
  data: {length: 512, train_limit: 64, validation_limit: 1}
  trainer: {max_steps: 192, devices: 1}
seed: [0, 1, 2]
eval:
  length: 512
  limit: [20]
  protect_prompt: 24
  charge_state: true
variants:
  mlp: {model.scorer: mlp}
  mlstm, no delay: {model.scorer: mlstm, model.delayed_readout: false}
  mlstm, delayed: {model.scorer: mlstm}
output: runs/ablations/state
