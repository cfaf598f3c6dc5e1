# Random Attention's protocol (arXiv 2609.03430). Its budgets leave out buffers that ours count.
# --policy replaces the list below.
model: Qwen/Qwen3-4B
task: [aime24, aime25, hmmt]
budget: [4096]
samples: 16
max_new_tokens: 32768
protect_prompt: true
policy: ["random-64=random:interval=64", recency, snapkv, rkv, vase]
