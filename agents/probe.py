"""Find out how a model can be run, by trying it beside its stock forward pass. The fast path needs a match."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..envs import UsageError
from .attention import ATTENTION, UnsupportedError, run_flat
from .cpu import cpu_kernels, warn_portable
from .network import LogitRule, Network, Traits
from .plain import CachedBatch, padded_hidden, rope_switch
from .tree import Tree, attention_for
from .view import unwrap, view

_SHARP = 64
"""Attention scores past this size differ by a quarter or more once they are rounded to bfloat16."""


@contextmanager
def full_precision() -> Iterator[None]:
    """A program may have let float32 products round to TF32 or bfloat16, which is more than a probe allows."""
    backends: Any = torch.backends
    settings = backends.cuda.matmul, backends.mkldnn.matmul
    lowered = {each: each.fp32_precision for each in settings if each.fp32_precision in ("tf32", "bf16")}
    for each in lowered:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each, precision in lowered.items():
            each.fp32_precision = precision


@torch.no_grad()
@full_precision()
def probe(model: Any, plain: bool = False) -> Traits:
    model = unwrap(model)
    if packed := {type(weight).__name__ for weight in model.parameters()} - {"Parameter", "Tensor"}:
        raise UsageError(f"this model's weights are {min(packed)}s; quantised models are not supported")
    rule = _logit_rule(model)
    stock = Network(model, torch.float32, Traits(rule))
    draw = random.Random(0)
    trunk, left, right = ([draw.randrange(stock.vocabulary) for _ in range(length)] for length in (4, 5, 3))
    rows = [trunk + left, trunk + right]
    expected = [padded_hidden(stock, [row], [len(row) - 1])[0] for row in rows]
    try:
        if plain:
            raise UnsupportedError("it was asked for")
        return _try_tree(model, rule, rows, expected)
    except Exception as error:  # whatever breaks under our attention, the stock code still runs
        why = str(error) if isinstance(error, UnsupportedError) else f"it fails on a flat batch ({error!r})"
    try:
        batch = CachedBatch(stock, [row[:-1] for row in rows])
        batch.feed([row[-1] for row in rows], [len(row) - 1 for row in rows])
        cached = _close(batch.hidden, torch.stack([states[-1] for states in expected]))
    except Exception:
        cached = False
    return Traits(rule, why, cached=cached)


def _close(ours: Tensor, stock: Tensor) -> bool:
    return bool((ours - stock).norm() <= 1e-4 * stock.norm())


def _logit_rule(model: Any) -> LogitRule:
    """Measure what happens to logits after the output layer, by having that layer give known values."""
    twin = view(model, torch.float32)
    if (head := twin.get_output_embeddings()) is None:
        raise UsageError(f"{type(model).__name__} has no language-model head")
    values = torch.tensor([0.0, 2**-8, 2.0**40, -20.0, -1.0, 3.0, 50.0], dtype=torch.float64, device=model.device)
    raw = values[:, None].expand(-1, len(head.weight))
    head.forward = lambda hidden: raw[None].clone()
    ids = torch.zeros(1, len(values), dtype=torch.long, device=model.device)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    logits = twin(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **decoder).logits[0].double()
    small, huge = (logits[1:3, 0] - logits[0, 0]).tolist()
    cap = huge if huge < 1e6 else None
    scale = (math.atanh(small / cap) * cap if cap else small) / 2**-8
    rule = LogitRule(float(f"{scale:.7g}"), cap, logits[0].float() if logits[0].any() else None)
    if logits.shape != raw.shape or not _close(rule(raw[3:]), logits[3:]):
        raise UsageError(f"{type(model).__name__} changes its logits in a way other than a scale, soft-cap or bias")
    return rule


def _try_tree(model: Any, rule: LogitRule, rows: list[list[int]], expected: list[Tensor]) -> Traits:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or []
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder")
    if others := set(kinds) - {"full_attention", "sliding_attention"}:
        raise UnsupportedError(f"it has {min(others)} layers")
    # These three begin to matter at lengths that a short probe never reaches.
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", None):
        raise UnsupportedError("its attention depends on the position in the batch")
    if rope_switch(model.config) < math.inf:
        raise UnsupportedError("LongRoPE depends on the longest sequence in a batch")

    traits, heads = _run_tree(model, Traits(rule), rows, expected)
    kernels = cpu_kernels() if model.device.type == "cpu" else None
    if kernels and all(kernels.attention.serves(*each) for each in heads):
        try:
            return _run_tree(model, replace(traits, cpu_kernels=True), rows, expected)[0]
        except Exception as error:
            warn_portable("CPU", error)
    return traits


def _run_tree(model: Any, traits: Traits, rows: list[list[int]], expected: list[Tensor]) -> tuple[Traits, set[Any]]:
    """Run two rows with a common prefix as one flat batch. Also gives the layers' key size, value size and soft-cap."""
    config = model.config.get_text_config()
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None) or None
    network, tree = Network(model, torch.float32, traits, ATTENTION), Tree.pack(rows)
    attention, sizes, sharp, heads = attention_for(tree.runs, network), dict[int, int](), set[int](), set[Any]()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float, given: int | None, cap: float | None) -> Any:
        if layer in sizes:
            raise UnsupportedError("a layer attends more than once")
        if given != (window if not kinds or kinds[layer] == "sliding_attention" else None):
            raise UnsupportedError("its sliding window is given only by the mask")
        sizes[layer] = k[0].numel() + v[0].numel()
        heads.add((k.shape[2], v.shape[2], cap))
        if (
            torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1)).abs().max() * scale
            > _SHARP
        ):
            sharp.add(layer)
        return attention(layer, q, k, v, scale, given, cap)

    hidden = run_flat(network, tree.tokens, tree.runs, attend)  # pyright: ignore[reportArgumentType]
    if not sizes:
        raise UnsupportedError("it does not use transformers' attention interface")
    if not all(_close(hidden[path[-2:]], states) for path, states in zip(tree.paths, expected, strict=True)):
        raise UnsupportedError("a flat batch does not match its stock forward pass")
    return replace(traits, slot_size=sum(sizes.values()), sharp_layers=frozenset(sharp)), heads
