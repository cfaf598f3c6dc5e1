"""Train scorers, compare them with Random Attention, and generate. Usage: python train_and_generate.py [MODEL]"""

import sys

import kvpop

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
run = kvpop.fit(name, "builtin:docs", budget=64, length=256, max_steps=20, calibration_documents=2, devices=1)
scorers = run.export("scorers")
print(kvpop.evaluate(run.model, [scorers, "snapkv"], data="builtin:held-out", length=256, limit=8))

inputs = run.tokenizer("A Python generator is", return_tensors="pt").to(run.model.device)
with kvpop.attach(run.model, scorers) as cache:
    output = run.model.generate(**inputs, **cache.as_argument(), max_new_tokens=100)
print(run.tokenizer.decode(output[0]))
