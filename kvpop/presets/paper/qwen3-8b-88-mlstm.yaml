# The paper's mLSTM scorer at 88% compression.
base: qwen3-4b-75-mlp.yaml
model:
  name: Qwen/Qwen3-8B
  budget: 2048
  scorer: mlstm
trainer:
  default_root_dir: runs/qwen3-8b-88-mlstm
