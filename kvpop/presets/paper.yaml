# The paper's scorers and losses in place of the default recipe. Give it after a config that names a model and data.
model:
  allocation: even
  hidden_state: false
  decay_unit: token
  loss: boundary
  target_order: 1
  lse: sparse
  kl_stage: null
  gate_temperature: 0.25
  scorer_lr: 1.0e-3
  keep_features: null
data:
  facts: 0
