# The paper's mLSTM scorer at 88% compression.
base: qwen3-4b-75-mlp.yaml
model:
  budget: 2048
  scorer: mlstm
trainer:
  default_root_dir: runs/qwen3-4b-88-mlstm
