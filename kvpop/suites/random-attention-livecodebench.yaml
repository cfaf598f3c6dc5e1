# Random Attention's protocol (arXiv 2609.03430), with every policy keeping the prompt.
# --policy replaces the list below. Needs --allow_code.
model: Qwen/Qwen3-4B
task: [livecodebench-medium]
# Its budget of 3,072, and beside that its buffer of the newest 64 tokens.
budget: [3136]
window: 64
samples: 4
max_new_tokens: 32768
protect_prompt: true
policy:
  - random-64=random:interval=64
  - recency
  - snapkv=snapkv:interval=64,candidates=true
  - rkv=rkv:interval=64,candidates=true
  - vase=vase:interval=64,candidates=true
