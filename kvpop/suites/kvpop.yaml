# KVpop's tasks and budgets (arXiv 2607.05061); samples and reply length follow Random Attention's protocol.
# --policy replaces the list below: name your exports there.
model: Qwen/Qwen3-4B-Instruct-2507
task: [aime24, aime25, hmmt]
budget: [4096, 2048]
sinks: 4
window: 256
samples: 16
max_new_tokens: 32768
protect_prompt: true
policy: [streaming, tova]
