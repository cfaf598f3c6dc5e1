"""Finds out what a model does by running a miniature of it, and refuses one that kvpop could not reproduce.

The miniature has the model's own class and settings, but few heads, narrow layers and random weights in fp32. So the
check is sharp whatever the real weights' precision, and needs none of them.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from kvpop.errors import KvpopError, headline
from kvpop.hf.configs import (
    LINEAR,
    attending_indices,
    declared,
    layer_kinds,
    linear_indices,
    shape_of,
    unsupported,
)
from kvpop.hf.linear import CACHE_ARGUMENTS
from kvpop.hf.mamba import mamba_state, mixer_of
from kvpop.kernels import Attention, Rope, soft_capped

_IMPLEMENTATION = "kvpop_miniature"
_TOKENS = 12
_WINDOW = 5
_MOST_WEIGHTS = 3 * 10**8
_TOLERANCE = 1e-3
_SMALL = {
    **dict.fromkeys(["vocab_size", "intermediate_size", "moe_intermediate_size"], 32),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"], 2),
    **dict.fromkeys(["vocab_size_per_layer_input", "hidden_size_per_layer_input"], 32),
    "top_k_experts": 2,
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "moe_latent_size"], 32),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_n_groups", "n_groups"], 1),
    **dict.fromkeys(["mamba_d_ssm", "mamba_d_state", "ssm_state_size"], 8),
    "sliding_window": _WINDOW,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


class ObservedLayer(NamedTuple):
    """These are fields of `LayerSpec`."""

    uses_rope: bool
    interleaved_dims: int
    softcap: float | None
    learned_sinks: str | None


class Observed(NamedTuple):
    layers: list[ObservedLayer]
    """Those that attend."""
    logit_scale: float
    logit_softcap: float | None
    frequencies: list[Tensor]
    """RoPE's, for each of the `layers`, even one that does not use them."""


class _AttentionCall(NamedTuple):
    module: Any
    query: Tensor
    keys: Tensor
    values: Tensor
    attention: Attention


_KNOWN: dict[tuple[type, str], Observed] = {}


def observe(config: PretrainedConfig) -> Observed:
    small = _small_config(config)
    key = type(small), small.to_json_string(use_diff=False)
    if key not in _KNOWN:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            try:
                _KNOWN[key] = _examine(_miniature(small))
            except KvpopError:
                raise
            except Exception as error:
                raise unsupported(
                    config, f"a small copy of it does not run here ({headline(error)})"
                ) from error
    return _KNOWN[key]


def attention_of(layer: Any) -> Any:
    """The attention of a decoder's layer that attends."""
    return layer.self_attn if hasattr(layer, "self_attn") else layer.mixer


def frequencies_of(decoder: PreTrainedModel, kind: str) -> Tensor:
    """RoPE's, for a `kind` of layer. All 0 in a model that has none."""
    if getattr(decoder, "rotary_emb", None) is None:
        return torch.zeros(shape_of(decoder.config).head_dim // 2)
    shared = getattr(decoder.rotary_emb, "inv_freq", None)
    return getattr(decoder.rotary_emb, f"{kind}_inv_freq") if shared is None else shared


def deinterleaved(vectors: Tensor, interleaved_dims: int) -> Tensor:
    """Reorder `[..., D]` so that RoPE's pairs lie as in `Rope`. Done to queries and keys, it changes no product."""
    if not interleaved_dims:
        return vectors
    return torch.cat(
        [
            vectors[..., :interleaved_dims:2],
            vectors[..., 1:interleaved_dims:2],
            vectors[..., interleaved_dims:],
        ],
        -1,
    )


def _small_config(config: PretrainedConfig) -> PretrainedConfig:
    head_dim = min(layer.head_dim for layer in shape_of(config).heads)
    small = copy.deepcopy(config.get_text_config())
    vars(small).pop("quantization_config", None)
    if getattr(small, "per_layer_attributes", None):
        small.per_layer_config = {
            index: {name: value for name, value in own.items() if name not in _SMALL}
            for index, own in small.to_dict()["per_layer_config"].items()
        }
    for name, size in _SMALL.items():
        if full := getattr(small, name, None):
            # Some families give each layer its own.
            by_layer = isinstance(full, list) and not name.endswith("_token_id")
            setattr(small, name, [size] * len(full) if by_layer else size)
    small.update({"hidden_size": 2 * head_dim, "dtype": torch.float32, "name_or_path": ""})
    small.update({"output_attentions": False, "output_router_logits": False, "_attn_implementation": "eager"})
    if LINEAR in (kinds := layer_kinds(small)) and not mamba_state(small):
        # They run on the model's own code, whose fast kernels may need a GPU.
        small.layer_types = [kind for kind in kinds if kind != LINEAR]
        small.num_hidden_layers = len(small.layer_types)
    return small


@torch.no_grad()
def _miniature(config: PretrainedConfig) -> PreTrainedModel:
    def build() -> PreTrainedModel:
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)

    with torch.device("meta"):
        if build().num_parameters() > _MOST_WEIGHTS:
            raise unsupported(config, "it has parts that kvpop cannot shrink, to check them")
    torch.default_generator.manual_seed(0)
    model = build().eval()
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, config.hidden_size**-0.5)
        else:
            # Norms too, or one that follows RoPE would go unnoticed.
            weight.add_(torch.randn_like(weight) / 5)
    _skip_mamba(model)
    for module in model.modules():
        if isinstance(getattr(module, "scaling", None), float) and hasattr(module, "head_dim"):
            # With random weights, sharper attention would blow rounding errors up from layer to layer.
            module.scaling = min(module.scaling, module.head_dim**-0.5)
    return model


def _skip_mamba(model: PreTrainedModel) -> None:
    """Its fast kernels may need a GPU, and not every family has a setting that leaves its blocks out."""
    for index in linear_indices(model.config):
        mixer = mixer_of(model.get_decoder().layers[index])
        if mixer is None:
            raise unsupported(model.config, "its recurrent layers are of a kind that kvpop does not know")
        mixer.forward = lambda hidden_states, **_: hidden_states


@torch.no_grad()
def _examine(model: PreTrainedModel) -> Observed:
    config = model.config
    decoder = model.get_decoder()
    tokens = torch.arange(1, _TOKENS + 1)[None]
    shape = shape_of(config)
    # For each layer that attends, the number of the one whose keys it sees.
    owners = [*range(shape.layers), *shape.lenders]
    dense = model(tokens, use_cache=True, output_hidden_states=True)
    AttentionInterface.register(_IMPLEMENTATION, _plain_attention)
    model.set_attn_implementation(_IMPLEMENTATION)

    def run(input_ids: Tensor, positions: Tensor) -> tuple[Tensor, list[_AttentionCall]]:
        calls: list[_AttentionCall] = []
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool)
        options = {
            "position_ids": positions,
            "attention_mask": mask,
            "kvpop_notes": (calls, [shape.sliding_windows[owner] for owner in owners]),
        }
        return decoder(input_ids, use_cache=False, **options).last_hidden_state, calls

    hidden, calls = run(tokens, tokens - 1)
    first_borrower = len(layer_kinds(config))
    attending = [*attending_indices(config), *range(first_borrower, first_borrower + len(shape.lenders))]
    if [call.module for call in calls] != [attention_of(decoder.layers[index]) for index in attending]:
        raise unsupported(
            config, "its layers do not each attend once, through transformers' attention interface"
        )
    cache = next(dense[name] for name in CACHE_ARGUMENTS if name in dense)
    owning = attending_indices(config)
    for call, index, heads in zip(calls[: shape.layers], owning, shape.heads, strict=True):
        held = cache.layers[index]
        plain = call.keys.shape == call.values.shape == (1, heads.kv_heads, _TOKENS, heads.head_dim)
        if not (plain and _alike(call.keys[:, :, -1], held.keys[:, :, -1])):
            raise unsupported(
                config, "its cache holds something other than the keys and values that it attends to"
            )
    if not _alike(hidden, dense.hidden_states[-1]) or any(
        c.attention.scale != c.module.scaling for c in calls
    ):
        raise unsupported(config, "kvpop's attention does not give the same result as its own")

    # Alone, a token has the same hidden states at any position.
    _, pairs = run(torch.ones(2, 1, dtype=torch.int64), torch.tensor([[0], [_TOKENS]]))
    frequencies = [frequencies_of(decoder, layer_kinds(config)[index]) for index in owning]
    layers = [
        _observe_layer(config, call, frequencies[owner]) for call, owner in zip(pairs, owners, strict=True)
    ]
    for number, lender in enumerate(shape.lenders, shape.layers):
        if layers[number] != layers[lender] or not _borrows(calls[number], calls[lender]):
            raise unsupported(config, "its layers borrow keys and values in a way that kvpop does not know")
    raw = model.get_output_embeddings()(hidden)
    softcap = declared(config, "final_logit_softcapping")
    scale = 1.0 if softcap else float(f"{(dense.logits / raw).median():.5g}")
    if not _alike(soft_capped(raw * scale, softcap), dense.logits):
        raise unsupported(config, "it changes its logits in a way that kvpop does not know")
    return Observed(layers[: shape.layers], scale, softcap, frequencies)


def _borrows(call: _AttentionCall, lender: _AttentionCall) -> bool:
    """Say whether only the query of a `call` differs from the `lender`'s."""
    same_vectors = torch.equal(call.keys, lender.keys) and torch.equal(call.values, lender.values)
    return same_vectors and call.attention.sink_logits is None and call.attention == lender.attention


def _observe_layer(config: PretrainedConfig, call: _AttentionCall, frequencies: Tensor) -> ObservedLayer:
    """`call` has one token at position 0 and, in a second row, at `_TOKENS`."""
    first, later = torch.cat([call.query, call.keys], 1)
    names = call.module.named_parameters()
    sinks = next((name for name, weight in names if weight is call.attention.sink_logits), None)
    for uses_rope, interleaved_dims in ((True, 0), (True, 2 * len(frequencies)), (False, 0)):
        start = deinterleaved(first, interleaved_dims)
        end = deinterleaved(later, interleaved_dims)
        if _alike(Rope(frequencies * uses_rope, 0).rotated(start, torch.tensor(_TOKENS)), end):
            return ObservedLayer(
                uses_rope and bool(frequencies.any()), interleaved_dims, call.attention.softcap, sinks
            )
    raise unsupported(config, "positions reach its queries and keys in a way that kvpop does not know")


def _plain_attention(
    module: Any, query: Tensor, keys: Tensor, values: Tensor, *_: Any, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    """What kvpop's kernels would compute with a slot for every token."""
    if "kvpop_notes" not in kwargs:
        raise unsupported(module.config, "its layers do not pass keyword arguments on to their attention")
    calls, sliding_windows = kwargs["kvpop_notes"]
    attention = Attention(scaling, sliding_windows[len(calls)], kwargs.get("softcap"), kwargs.get("s_aux"))
    calls.append(_AttentionCall(module, query, keys, values, attention))
    ages = torch.arange(query.shape[2])[:, None] - torch.arange(keys.shape[2])
    weights = attention.weights(query @ keys.mT, (ages >= 0) & (ages < (attention.sliding_window or _TOKENS)))
    return (weights @ values).transpose(1, 2).contiguous(), None


def _alike(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= _TOLERANCE * expected.norm())
