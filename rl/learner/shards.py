"""FSDP2: each rank keeps some rows of every weight, with their gradients and AdamW's moments.

A block's weights are gathered for its pass, by all ranks at once, so each must make the same number of passes. A
checkpoint holds the model whole and a file of moments from each rank, and opens on any number of ranks.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ...agents import ModelAgent, TokenSequence
from ...agents.model.view import unwrap
from ...envs import UsageError
from ..config.sections import OptimizerConfig
from ..run.folder import OPTIMIZER
from .copies import ModelCopier, rebuilt
from .optimizer import Optimizer
from .placement import Placement, Score
from .ranks import Ranks
from .weights import Weights, load_weights

_IDLE = TokenSequence([0, 0], [0, 1], [0.0, 0.0], [-1, 0])


class Shards(ModelCopier):
    """Shards `model` in place. `self.model` is an empty twin, of the stock class."""

    def __init__(self, model: Any, mesh: Any, dtype: torch.dtype) -> None:
        super().__init__(
            rebuilt(model, {name: weight.detach().to("meta") for name, weight in model.named_parameters()})
        )
        # Gathered in the compute precision: a cast made afterwards would be kept whole until the backward pass.
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for block in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]:
            fully_shard(block, mesh=mesh, mp_policy=policy)
        # The rest stays gathered after the forward pass, since the scorer runs the output layer later.
        self.root: Any = fully_shard(unwrap(model), mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        self.weights: dict[str, Any] = dict(model.named_parameters())

    @torch.no_grad()
    def copy(self, dtype: torch.dtype | None, device: Any, *, to_run: bool = False, wanted: bool = True) -> Any:
        everything, tensors = to_run or not hasattr(self.model, "peft_config"), {}
        for name, weight in self.weights.items():
            if everything or weight.requires_grad:
                whole = weight.to(dtype).full_tensor()
                tensors |= {name: whole.to(device)} if wanted else {}
        return rebuilt(self.model, tensors) if wanted else None


class ShardedOptimizer(Optimizer):
    """Steps this rank's rows as plain tensors, beside the weights that are not sharded."""

    def __init__(self, parameters: dict[str, Any], config: OptimizerConfig, ranks: Ranks) -> None:
        self.ranks = ranks
        self.sharded: dict[str, Any] = {
            name: weight for name, weight in parameters.items() if isinstance(weight, DTensor)
        }
        rows = {name: nn.Parameter(weight.detach().to_local()) for name, weight in self.sharded.items()}
        super().__init__(parameters | rows, config)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        for name, weight in self.sharded.items():
            rows, gradient = self.parameters[name], weight.grad
            rows.data = weight.to_local()
            if isinstance(gradient, DTensor):  # FSDP takes the mean over ranks, and a loss here adds up over them.
                rows.grad = gradient.to_local().mul_(self.ranks.count)
        return super().step(lr)

    def clear(self) -> None:
        super().clear()
        for weight in self.sharded.values():
            weight.grad = None

    @property
    def _own(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.parameters.items() if self.ranks.leads or name in self.sharded}

    def _norm(self) -> Tensor:
        squares = super()._norm().to(next(iter(self.parameters.values())).device) ** 2
        self.ranks.combine([squares])
        return squares.sqrt()

    def own_rows(self, name: str, whole: Tensor) -> Tensor:
        if name not in self.sharded:
            return whole
        size = -(-len(whole) // self.ranks.count)
        return whole[self.ranks.index * size :][:size]


class Sharded(Placement):
    sharded = True

    def __init__(self, agent: ModelAgent, weights: Weights, config: OptimizerConfig, ranks: Ranks) -> None:
        if not agent.fast:  # There the number of passes in a micro-batch depends on its rows.
            raise UsageError(f"shard needs the fast path, and this model runs in {agent.path}")
        self.ranks, agent.compiles = ranks, False
        ranks.broadcast(weights.trainable.values())
        mesh = init_device_mesh(agent.device.type, (ranks.count,))
        self.copier = self._shards = Shards(agent.model, mesh, agent.dtype)
        if weights.reference is not None:
            Shards(weights.reference, mesh, agent.dtype)
        self.optimizer = self._optimizer = ShardedOptimizer(weights.trainable, config, ranks)
        self.replicated = [weight for weight in weights.heads.parameters() if weight.requires_grad]

    def in_step(self, micro_batches: list[list[int]], score: Score) -> Iterator[list[int]]:
        """After its own, this rank makes passes that count for nothing until the busiest is through."""
        for part in micro_batches:
            self.ranks.gather(True)
            yield part
        while any(self.ranks.gather(False)):
            with self.ranks.in_touch():
                if (idle := score([_IDLE]).logprobs).requires_grad:
                    (0 * idle.sum()).backward()

    def save(self, folder: Path, write: Callable[[Any, Path], None]) -> None:
        model = self._shards.copy(None, "cpu", wanted=self.ranks.leads)
        folder = self.ranks.first(folder.resolve)
        if self.ranks.leads:
            write(model, folder)
        else:
            self.optimizer.save(file := folder / OPTIMIZER.replace(".", f"-{self.ranks.index:05d}."))
            with open(file) as written:  # The first rank cannot flush what another machine has cached.
                os.fsync(written.fileno())
        self.ranks.gather(None)

    @torch.no_grad()
    def load(self, folder: Path) -> None:
        self._shards.root.reshard()
        trained = self._optimizer.sharded
        model = rebuilt(self._shards.model, {name: torch.empty(weight.shape) for name, weight in trained.items()})
        load_weights(model, folder)
        for name, whole in model.named_parameters():
            if name in trained:
                trained[name].to_local().copy_(self.optimizer.own_rows(name, whole))
