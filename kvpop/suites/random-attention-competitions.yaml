# Random Attention's protocol (arXiv 2609.03430), with every policy keeping the prompt.
# --policy replaces the list below.
model: Qwen/Qwen3-4B
task: [aime25-26, hmmt25]
# Its budget of 4,096, and beside that its buffer of the newest 64 tokens.
budget: [4160]
window: 64
samples: 16
max_new_tokens: 32768
protect_prompt: true
policy:
  - random-64=random:interval=64
  - recency
  - snapkv=snapkv:interval=64,candidates=true
  - rkv=rkv:interval=64,candidates=true
  - vase=vase:interval=64,candidates=true
