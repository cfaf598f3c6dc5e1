# The paper's mLSTM scorer at 75% compression.
base: qwen3-4b-75-mlp.yaml
model:
  scorer: mlstm
trainer:
  default_root_dir: runs/qwen3-4b-75-mlstm
