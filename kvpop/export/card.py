"""The model card of an export."""

from typing import Any

import yaml

OWN_TEXT = "<text that quotes itself>"
"""How a config names the text that `kvpop fit MODEL` makes."""
_TUNINGS = {
    "frozen": "The model's own weights stay as they are.",
    "lora": "They come with a LoRA adapter, which `kvpop.attach` applies for the length of its block.",
    "full": "They come with fine-tuned weights, which `kvpop.attach` swaps in for the length of its block.",
}


def model_card(config: dict[str, Any]) -> str:
    """`config` is an export's configuration, as plain data."""
    backbone = config["backbone"]
    budget = config["budget"]
    sharing = "on average, shared out by need" if budget["allocation"] else "the same in every head"
    header = {"library_name": "kvpop", "tags": ["kvpop", "kv-cache"]}
    if backbone["name"].count("/") == 1:
        header["base_model"] = backbone["name"]
    return f"""---
{yaml.safe_dump(header)}---

# kvpop {config["scorer"]["own"] or config["scorer"]["kind"]} scorers for {backbone["name"]}

They choose which tokens stay in a KV cache of fixed size. They were trained to keep {budget["slots"]} tokens
in each attention head ({budget["sinks"]} sinks, a window of {budget["window"]}, {sharing}),
for the weights with fingerprint `{backbone["fingerprint"]}`.
{_TUNINGS[config["tuning"]]}
Check them with `kvpop eval` on your own text, at your own length and budget.

```python
import kvpop

with kvpop.attach(model, "FOLDER_OR_HUB_ID") as cache:
    model.generate(**inputs, past_key_values=cache)
```

{_training(config["training"])}"""


def _training(training: dict[str, Any]) -> str:
    if "config" not in training:
        return ""
    config = yaml.safe_dump(training["config"], sort_keys=False, default_flow_style=None)
    placeholders = "\nA name that begins with `YOUR_` stands for a local path.\n" if "YOUR_" in config else ""
    if OWN_TEXT in training["config"]["data"]["train"]:
        name = training["config"]["model"]["name"]
        command = f"`kvpop fit {name}`, which makes its own text. It ran with these settings"
    else:
        command = "`kvpop fit --config run.yaml`, with this as `run.yaml`"
    return f"""## Training

They are step {training["steps"]} of {command}:

```yaml
{config}```
{placeholders}"""
