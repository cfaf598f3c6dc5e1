"""Sequences as named tensors, with each head's slots in no order, so that they outlive a change of the page."""

from itertools import product

import torch
from torch import Tensor

from kvpop.cache.growing import GrowingEngine
from kvpop.cache.history import Rows
from kvpop.cache.sequences import BoundPlan, Sequences


def stored_tensors(held: Sequences | None) -> dict[str, Tensor]:
    tensors = {"rows.lengths": torch.zeros(0)}
    if held is not None:
        layers = range(held.plan.shape.layers)
        tensors = {f"rows.{name}": tensor for name, tensor in held.rows._asdict().items()}
        for at, name in product(layers, held.engines[0].pool.layout.slot_fields):
            tensors[f"layers.{at}.{name}"] = torch.cat(held.heads(name, at), 1)[:, None]
        for name in held.engines[0].pool.layout.state:
            tensors[f"memory.{name}"] = torch.stack([held.state(name, at).cpu() for at in layers])
        tensors |= {f"linear.{name}": state for name, state in held.linear.items()}
    return tensors


def restored_sequences(plan: BoundPlan, tensors: dict[str, Tensor], room: int) -> Sequences:
    rows = Rows(*(tensors[f"rows.{name}"] for name in Rows._fields))
    held = Sequences(plan, rows, room, tensors["layers.0.keys"].dtype)
    for name, state in held.linear.items():
        state.copy_(tensors[f"linear.{name}"])
    for layer, rule in enumerate(held.rules):
        engine = held.engine(layer)
        device = plan.devices[layer]
        layout = engine.pool.layout
        index = layer - engine.first_layer
        saved = {name: tensors[f"layers.{layer}.{name}"].to(device) for name in layout.slot_fields}
        if isinstance(engine, GrowingEngine) and rule.is_scored:
            engine.resize(saved["positions"][0].numel() // plan.shape.kv_heads)
            layout = engine.pool.layout
        for name in layout.state:
            held.state(name, layer).copy_(tensors[f"memory.{name}"][layer])
        window = layout.windows[index]
        lengths = rows.lengths[:, None].to(device)
        for head, size in enumerate(layout.sizes[index]):
            # Heads lie one after another; in version 1 also side by side, padded to the largest.
            fields = {
                name: x[:, 0].split(layout.counts[name][index], 1)[head]
                if x.shape[1] == 1
                else x[:, head, :size]
                for name, x in saved.items()
            }
            positions = fields["positions"]
            filled = (positions >= 0) & (positions < lengths)
            older = filled & (positions < lengths - window)
            slots = torch.where(older, window + older.cumsum(1) - 1, positions % window)
            for name, field in fields.items():
                first = size - field.shape[1] if layout.slot_fields[name].slots == "quantized" else 0
                own, places = (each.narrow(1, first, field.shape[1]) for each in (filled, slots - first))
                held.heads(name, layer)[head][own.nonzero()[:, 0], places[own]] = field[own]
    return held
