# Random Attention's protocol (arXiv 2609.03430), with every policy keeping the prompt.
# --policy replaces the list below.
model: Qwen/Qwen3-4B
task: [math500]
# Its budget of 1,024, and beside that its buffer of the newest 64 tokens.
budget: [1088]
window: 64
samples: 2
max_new_tokens: 32768
protect_prompt: true
policy:
  - random-64=random:interval=64
  - recency
  - snapkv=snapkv:interval=64,candidates=true
  - rkv=rkv:interval=64,candidates=true
  - vase=vase:interval=64,candidates=true
