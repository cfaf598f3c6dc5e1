# The paper's mLSTM scorer at 75% compression.
base: qwen3-4b-75-mlp.yaml
model:
  name: Qwen/Qwen3-8B
  scorer: mlstm
trainer:
  default_root_dir: runs/qwen3-8b-75-mlstm
