"""From a batch with advantages to new weights.

A step's batch is cut into minibatches, each one optimizer step, and each of those into micro-batches that fit in
memory. Token weights are fixed before the second cut, so neither it nor the rows skipped change the update.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from ...agents import ModelAgent
from ...agents.model.opening import without_progress_bars
from ...agents.model.towers import processor_files
from ...envs import UsageError
from ..algorithms.batch import Batch, Prediction, spread
from ..algorithms.config import AlgorithmConfig
from ..algorithms.losses import needed, objective
from ..config.settings import TrainConfig
from ..run.folder import OPTIMIZER
from .heads import heads_for
from .placement import Placement, Replicated
from .ranks import Ranks
from .scoring import Scorer
from .weights import Weights, frozen_copy, prepare, stop_at

_CHANGED = WeakSet[Any]()
"""The models that have been trained in place in this process."""


class Learner:
    """An agent's weights as they train. A scorer, the algorithm's loss and a placement make each update."""

    def __init__(self, agent: ModelAgent, config: TrainConfig, ranks: Ranks) -> None:
        self.agent, self.policy, self._config, algorithm = agent, agent.trained_policy, config, config.algorithm
        if added := self.policy.added:
            reference = frozen_copy(added, torch.float32) if algorithm.use_reference else None
            self.weights = Weights(added, heads_for(agent.model, algorithm, config.seed), reference)
        else:
            self.weights = prepare(agent.model, config, agent.dtype)
            agent.model = self.weights.model
            stop_at(agent.model, agent.chat.end_ids)
        self._processor_files = {} if added else processor_files(agent.model)
        self.placement = _placement(agent, self.weights, config, ranks)
        self.heads, self.optimizer = self.weights.heads, self.placement.optimizer
        self.scorer = Scorer(agent, config.token_budget, policy=self.policy)
        if (algorithm.use_reference or algorithm.epochs > 1) and not (added or self.placement.sharded):
            self.scorer.reuse_frozen_blocks()

    @torch.no_grad()
    def review(self, batch: Batch, config: AlgorithmConfig) -> Batch:
        """Fill in what must be known before advantages: the reference's log-probs, and the policy's if they matter."""
        if actions := self.policy.actions:
            episodes = [replace(each, sequences=[*map(actions, each.sequences)]) for each in batch.episodes]
            batch = replace(Batch.of(episodes), baselines=batch.baselines)
        rows = batch.lengths.nonzero()[:, 0].tolist()
        if config.use_reference:
            self._consult_reference(batch, rows)
        if config.record.use_critic or config.kl_penalty_fn != "none":
            self._remember(batch, rows, config)
        return batch

    def update(
        self,
        batch: Batch,
        config: AlgorithmConfig,
        lr: float,
        order: random.Random,
        updates: int,
        hold: Callable[[], None],
    ) -> dict[str, float]:
        """Train on a step's batch. `updates` optimizer steps came before; `hold` is called before weights change."""
        if self.policy.most_turns:
            self._keep_some_turns(batch, self.policy.most_turns)
        size = 1 if config.record.can_balance_batch else 2
        units = [list(range(row, row + size)) for row in range(0, len(batch), size)]
        sums: Any = Counter()
        norms: list[float] = []
        self.optimizer.clear()
        _CHANGED.add(self.weights.model)
        minibatches = [rows for _ in range(config.epochs) for rows in _minibatches(units, config.minibatch_size, order)]
        if config.advantage != "none":
            # The first minibatch finds its old log-probs as it trains; the other rows meet weights that have moved.
            unknown = needed(batch, config) & ~batch.scored
            unknown[minibatches[0]] = False
            self._remember(batch, unknown.nonzero()[:, 0].tolist(), config)
        known = batch.scored
        for rows in minibatches:
            sums.update(self.placement.combine_gradients(self._accumulate(batch, rows, size, config)))
            self.placement.combine_scores(batch)
            known = known if norms else batch.scored.clone()
            hold()
            norms.append(self.optimizer.step(lr))
            self.heads.after_update(updates + len(norms), config)
        batch.scored = known  # What was first scored after an update is no old log-prob.
        self.scorer.frozen_blocks.forget()
        finite = [norm for norm in norms if math.isfinite(norm)]
        tokens, loss = max(1.0, float(sums.pop("tokens", 0))), float(sums.pop("loss", 0))
        return {
            **{name: total / tokens for name, total in sums.items()},
            **self.policy.metrics([episode.sequences for episode in batch.episodes]),
            "loss": loss / len(norms),
            "grad_norm": sum(finite) / len(finite) if finite else math.nan,
            "updates": len(norms),
            "updates/skipped": len(norms) - len(finite),
        }

    def _keep_some_turns(self, batch: Batch, most: int) -> None:
        for row, episode in enumerate(batch.episodes):
            if len(turns := batch.turns[row, batch.mask[row]].unique().tolist()) > most:
                # Seeded by the episode, not by its row, which depends on the number of ranks.
                name = (
                    f"{self._config.seed} {self.agent.version} {episode.id} {hash(tuple(episode.sequences[0].tokens))}"
                )
                batch.mask[row] &= torch.isin(batch.turns[row], torch.tensor(random.Random(name).sample(turns, most)))

    def _accumulate(self, batch: Batch, rows: list[int], size: int, config: AlgorithmConfig) -> dict[str, float]:
        """Add this rank's part of a minibatch's gradient to the weights' `.grad`. Returns the sums of its metrics."""
        sums: Any = Counter()
        minibatch = batch.take(rows).weighed(config.loss_agg_mode, self._config.interaction.max_prompt_length)
        units = torch.arange(len(rows)).view(-1, size)
        wanted = needed(minibatch, config)[units].any(1)
        # With nothing to learn, one row is still scored: it measures `logprob_gap`, and momentum gets its step.
        chosen = units[wanted] if wanted.any() else units[minibatch.lengths[units].all(1)][:1]
        for some, part in self.micro_batches(minibatch, chosen.tolist()):
            now = self.predict(part, entropy=bool(config.entropy_coef), heads=bool(config.record.heads))
            part.old_logprobs = torch.where(part.scored[:, None], part.old_logprobs, now.logprobs.detach())
            whole = [rows[row] for row in some]
            batch.old_logprobs[whole], batch.scored[whole] = part.old_logprobs.cpu(), True
            loss, metrics = objective(now, part, config)
            with self.placement.ranks.in_touch():
                loss.backward()
            sums["loss"] += loss.detach()
            sums["tokens"] += part.mask.sum()
            for name, values in metrics.items():
                sums[name] += torch.where(part.mask, values.detach(), 0).sum()
        for weight in self.optimizer.parameters.values():  # a tied embedding's, if the loss never read the output layer
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        return {name: float(total) for name, total in sums.items()}

    def _consult_reference(self, batch: Batch, rows: Sequence[int]) -> None:
        for some, part in self.micro_batches(batch, [[row] for row in rows], self.weights.reference):
            batch.ref_logprobs[some] = self.predict(part, model=self.weights.reference).logprobs.cpu()
        self.placement.ranks.combine([batch.ref_logprobs])

    @torch.no_grad()
    def _remember(self, batch: Batch, rows: Sequence[int], config: AlgorithmConfig) -> None:
        """Record what the policy says of these rows now, before it changes."""
        for some, part in self.micro_batches(batch, [[row] for row in rows]):
            now = self.predict(part, heads=config.record.use_critic)
            batch.old_logprobs[some], batch.scored[some] = now.logprobs.cpu(), True
            if "values" in now.heads:
                batch.old_values[some] = now.heads["values"].cpu()
        self.placement.combine_scores(batch)

    def micro_batches(
        self, batch: Batch, units: list[list[int]], model: Any = None
    ) -> Iterator[tuple[list[int], Batch]]:
        """This rank's rows of `units`, and their batch on the device, in parts that fit. A unit is never divided."""
        units = self.placement.share(batch, units)
        sequences = [[each for row in unit for each in batch.episodes[row].sequences] for unit in units]
        for part in self.placement.in_step(self.scorer.split(sequences), partial(self.scorer, model=model)):
            rows = [row for unit in part for row in units[unit]]
            yield rows, batch.take(rows, self.agent.device)

    def predict(self, batch: Batch, *, entropy: bool = False, heads: bool = False, model: Any = None) -> Prediction:
        """Score a micro-batch, with the policy or with another model."""
        sequences = [each for episode in batch.episodes for each in episode.sequences]
        with self.placement.ranks.in_touch():
            scores = self.scorer(sequences, batch.temperature, entropy=entropy, model=model)
        logprobs = spread(scores.logprobs, sampled := batch.sampled)
        outputs = self.heads(scores.hidden, batch.actions[sampled]) if heads else {}
        return Prediction(
            logprobs,
            torch.zeros_like(logprobs) if scores.entropy is None else spread(scores.entropy, sampled),
            {name: spread(values, sampled) for name, values in outputs.items()},
        )

    def save(self, folder: Path) -> None:
        """Write a folder that `from_pretrained` opens, with the heads and the optimizer beside the model."""
        self.placement.save(folder, self._write)

    def _write(self, model: Any, folder: Path) -> None:
        with without_progress_bars():
            model.save_pretrained(folder)
        if hasattr(model, "peft_config"):  # peft saves only its adapters, and the end tokens belong with them.
            model.generation_config.to_json_file(folder / "generation_config.json")
        self.agent.tokenizer.save_pretrained(folder)
        if template := self._config.chat_template:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        for name, content in self._processor_files.items():
            (folder / name).write_bytes(content)
        self.heads.save(folder)
        self.optimizer.save(folder / OPTIMIZER)

    def require_first_reference(self) -> None:
        """A checkpoint does not hold the reference: a run that resumes takes it from the model again."""
        if self.weights.reference is not None and self.weights.model in _CHANGED:
            raise UsageError(
                "this model was trained in place, so it is no longer the run's reference; to resume, load it again"
            )

    def load(self, folder: Path) -> None:
        (self.policy.added or self.placement).load(folder)
        self.heads.load(folder)
        self.optimizer.load(folder / OPTIMIZER)


def _placement(agent: ModelAgent, weights: Weights, config: TrainConfig, ranks: Ranks) -> Placement:
    if ranks.count == 1 or not config.shard:
        return Replicated(weights, config.optimizer, ranks)
    from .shards import Sharded  # It is slow to import.

    return Sharded(agent, weights, config.optimizer, ranks)


def _minibatches(units: list[list[int]], size: int, order: random.Random) -> list[list[int]]:
    """Rows in parts of at most `size` units. The parts are even, so that no optimizer step rests on a remainder."""
    count = math.ceil(len(units) / size) if size else 1
    units = order.sample(units, len(units)) if count > 1 else units
    return [[row for unit in units[start::count] for row in unit] for start in range(count)]
