"""Sequences as named tensors, with each head's slots in no order, so that they outlive a change of the page."""

import torch
from torch import Tensor

from kvpop.cache.growing import GrowingEngine
from kvpop.cache.history import Rows
from kvpop.cache.pool import Pool
from kvpop.cache.sequences import BoundPlan, Sequences


def stored_tensors(sequences: Sequences | None) -> dict[str, Tensor]:
    """Name all that `sequences` hold. A layer's slot field is `[batch, 1, rows, ...]`, head after head."""
    if sequences is None:
        return {"rows.lengths": torch.zeros(0)}
    tensors = {f"rows.{name}": tensor for name, tensor in sequences.rows._asdict().items()}
    for engine in sequences.engines:
        for layer, paged in enumerate(engine.layers, engine.first_layer):
            for name in paged.slots.fields:
                tensors[f"layers.{layer}.{name}"] = torch.cat(sequences.heads(name, layer), 1)[:, None]
    layers = range(sequences.plan.shape.layers)
    for name in sequences.engines[0].pool.spec.state:
        tensors[f"memory.{name}"] = torch.stack([sequences.state(name, layer).cpu() for layer in layers])
    return tensors | {f"linear.{name}": state for name, state in sequences.linear.items()}


def restored_sequences(plan: BoundPlan, tensors: dict[str, Tensor], room: int) -> Sequences:
    """Undo `stored_tensors`."""
    rows = Rows(**{name: tensors[f"rows.{name}"] for name in Rows._fields})
    sequences = Sequences(plan, rows, room, tensors["layers.0.keys"].dtype)
    for name, state in sequences.linear.items():
        state.copy_(tensors[f"linear.{name}"])
    for layer, rule in enumerate(sequences.rules):
        engine = sequences.engine(layer)
        index = layer - engine.first_layer
        device = plan.devices[layer]
        slots = engine.layers[index].slots
        saved = {name: tensors[f"layers.{layer}.{name}"][:, 0].to(device) for name in slots.fields}
        if isinstance(engine, GrowingEngine) and rule.is_scored:
            engine.resize(saved["positions"].shape[1] // len(slots.sizes))
        for name in engine.pool.spec.state:
            sequences.state(name, layer).copy_(tensors[f"memory.{name}"][layer])
        _restore_layer(engine.pool, index, saved, rows.lengths[:, None].to(device))
    return sequences


def _restore_layer(pool: Pool, index: int, saved: dict[str, Tensor], lengths: Tensor) -> None:
    """Put a layer's `saved` fields `[batch, rows, ...]` into blank pages, for sequences of `lengths` `[batch, 1]`."""
    slots = pool.spec.layers[index]
    by_head = {name: tensor.split(slots.row_counts(name), 1) for name, tensor in saved.items()}
    for head, positions in enumerate(by_head["positions"]):
        filled = (positions >= 0) & (positions < lengths)
        # A recent token's position decides its slot in the ring. The others follow the ring, in the file's order.
        older = filled & (positions < lengths - slots.window)
        new_slots = torch.where(older, slots.window + older.cumsum(1) - 1, positions % slots.window)
        for name, field in slots.fields.items():
            tier = slots.slots_of(field.tier)[head]
            is_token = filled[:, tier.start : tier.stop]
            new_rows = new_slots[:, tier.start : tier.stop] - tier.start
            page = is_token.nonzero()[:, 0]
            pool.heads(name, index)[head][page, new_rows[is_token]] = by_head[name][head][is_token]
