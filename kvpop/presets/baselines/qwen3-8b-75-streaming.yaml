# StreamingLLM+: the paper's training, with a cache of the sinks and the newest tokens.
base: ../paper/_base.yaml
model:
  name: Qwen/Qwen3-8B
  scorer: streaming
trainer:
  default_root_dir: runs/qwen3-8b-75-streaming
