"""Find out how a model can be run, by trying it beside its stock forward pass. The fast path needs a match."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...envs import UsageError
from .attention import AttentionRule, HeadShape, UnsupportedError
from .layers.masks import MASKED_TYPES, MaskError, configured_mask, require_configured_masks
from .layers.qwen4 import part_of_qwen4
from .network import Kernels, LogitRule, Network, Traits
from .padded import CachedBatch, padded_hidden, rope_switch
from .recurrent import LAYER_TYPES, Pieces, Recurrence, StatePool, require_known_recurrence
from .tree import Tree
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


class Probe:
    """Two random rows with a common prefix, and what the stock forward pass makes of them."""

    @torch.no_grad()
    @full_precision()
    def __init__(self, model: Any, portable: Kernels) -> None:
        self._model = model = unwrap(model)
        if packed := {type(weight).__name__ for weight in model.parameters()} - {"Parameter", "Tensor"}:
            raise UsageError(f"this model's weights are {min(packed)}s; quantised models are not supported")
        self._stock = Network(model, torch.float32, Traits(_logit_rule(model), "it is the stock one"), portable)
        draw = random.Random(0)
        trunk, left, right = ([draw.randrange(self._stock.vocabulary) for _ in range(size)] for size in (4, 5, 3))
        self._rows = [trunk + left, trunk + right]
        self._expected = [padded_hidden(self._stock, [row], [len(row) - 1])[0] for row in self._rows]

    @torch.no_grad()
    @full_precision()
    def traits(self, plain: bool = False) -> Traits:
        rule, rows = self._stock.traits.rule, self._rows
        try:
            if plain:
                raise UnsupportedError("it was asked for")
            _require_supported(self._model)
            modules = self._model.get_decoder().modules()
            recurs = any(isinstance(module, torch.nn.Conv1d) or part_of_qwen4(module) for module in modules)
            traits = self.run_tree(Traits(rule, state_size=recurs), self._stock.kernels)
            require_configured_masks(self._model, rows[0])
            return traits
        except MaskError as error:
            return Traits(rule, str(error))
        except Exception as error:  # whatever breaks under our attention, the stock code still runs
            why = str(error) if isinstance(error, UnsupportedError) else f"it fails on a flat batch ({error!r})"
        try:
            batch = CachedBatch(self._stock, [row[:-1] for row in rows])
            batch.feed([row[-1] for row in rows], [len(row) - 1 for row in rows])
            cached = _close(batch.hidden, torch.stack([states[-1] for states in self._expected]))
        except Exception:
            cached = False
        return Traits(rule, why, cached=cached)

    @torch.no_grad()
    @full_precision()
    def run_tree(self, traits: Traits, kernels: Kernels) -> Traits:
        """Run the rows as one flat batch, and note what the layers ask for. Raises if its results differ."""
        config = self._model.config.get_text_config()
        network, tree = Network(self._model, torch.float32, traits, kernels), Tree.pack(self._rows)
        attention, layers, sharp = kernels.attention(network, tree.segments), dict[int, HeadShape](), set[int]()

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rule: AttentionRule) -> Tensor:
            if layer in layers:
                raise UnsupportedError("a layer attends more than once")
            others = rule.mask, rule.softcap, rule.sinks is not None, rule.indexer.k.shape[1] if rule.indexer else 0
            layers[layer] = HeadShape(q.shape[1], k.shape[1], k.shape[2], v.shape[2], *others)
            if rule.mask != configured_mask(config, layer):
                raise UnsupportedError("its attention has another window than its config gives")
            scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))
            if scores.abs().max() * rule.scale > _SHARP:
                sharp.add(layer)
            return attention(layer, q, k, v, rule)

        pieces = Pieces.cut(tree.segments)
        recur = Recurrence(kernels, pieces, pool := StatePool(len(pieces.rows)))
        hidden = network.flat(tree.tokens, tree.segments, attend, recur=recur)  # pyright: ignore[reportArgumentType]
        if not (layers or pool.tensors):
            raise UnsupportedError("it does not use transformers' attention interface")
        if not all(_close(hidden[path[-2:]], states) for path, states in zip(tree.paths, self._expected, strict=True)):
            raise UnsupportedError("a flat batch does not match its stock forward pass")
        state_size = sum(each[0].numel() for each in pool.tensors.values())
        return replace(traits, layers=layers, state_size=state_size, sharp_layers=frozenset(sharp))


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


def _require_supported(model: Any) -> None:
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or []
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder")
    parts = {module: part_of_qwen4(module) for module in model.get_decoder().modules()}
    indexed = ["indexed_attention"] * ("QSAIndexer" in parts.values())
    if others := set(kinds) - {"full_attention", "mlp", "moe", *MASKED_TYPES, *LAYER_TYPES, *indexed}:
        raise UnsupportedError(f"it has {min(others)} layers")
    require_known_recurrence(model.get_decoder(), kinds, [module for module in parts if parts[module] == "PLELayer"])
    # These two begin to matter at lengths that a short probe never reaches.
    if getattr(config, "attn_temperature_tuning", None) and config.model_type != "llama4_text":
        raise UnsupportedError("its attention depends on the position in the batch")
    if rope_switch(model.config) < math.inf:
        raise UnsupportedError("LongRoPE depends on the longest sequence in a batch")
