# StreamingLLM+: the paper's training, with a cache of the sinks and the newest tokens.
base: ../paper/_base.yaml
model:
  scorer: streaming
trainer:
  default_root_dir: runs/qwen3-4b-75-streaming
