"""An algorithm is a record that names its advantage, loss, heads and data. The training loop knows none by name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..registry import ALGORITHMS


@dataclass(frozen=True)
class Algorithm:
    """What tells one algorithm from another. A subclass may extend `check_config`."""

    name: str
    advantage: str = "none"
    loss: str = "ppo"
    sample_strategy: str = "warmup"
    heads: Literal["value", "ilql"] | None = None
    schema: Literal["experience", "sft", "dpo", "scored"] = "experience"
    """What it learns from: episodes that it plays, or a file of demonstrations, of pairs or of scored episodes."""
    groups: int = 16
    group_size: int = 8
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the [algorithm] section. A key that the section lacks becomes an option of this algorithm alone."""

    @property
    def use_critic(self) -> bool:
        return self.heads == "value"

    @property
    def can_balance_batch(self) -> bool:
        """Whether rows may be reordered singly. Those of a preference pair stay together."""
        return self.schema != "dpo"

    def default_config(self) -> dict[str, Any]:
        """The [algorithm] section that this record stands for. The user's values win."""
        parts = {"advantage": self.advantage, "loss": self.loss, "sample_strategy": self.sample_strategy}
        return {**parts, **self.defaults}

    def check_config(self, config: Any) -> None:
        """Raise `UsageError` for a `TrainConfig` under which this algorithm would learn nothing, or something else."""
        config.check_algorithm()


def register_algorithm(algorithm: Algorithm) -> Algorithm:
    ALGORITHMS.add(algorithm.name, algorithm)
    return algorithm


_PPO = {
    "epochs": 4,
    "minibatch_size": 32,
    "lam": 0.95,
    "clip_ratio_c": 0.0,
    "kl_penalty_fn": "k1",
    "cliprange_reward": 10.0,
    "num_layers_unfrozen": 2,
}
_DAPO = {"clip_range_high": 0.28, "clip_ratio_c": 0.0, "mask_truncated": True, "penalty_factor": 1.0}
_GSPO = {"clip_range_low": 3e-4, "clip_range_high": 4e-4, "loss_agg_mode": "seq-mean-token-mean"}
_DPO = {"beta": 0.1, "kl_loss_fn": "k2", "loss_agg_mode": "seq-mean-token-mean"}
_ILQL = {"tau": 0.7, "gamma": 0.99}

BUILT_IN = (
    Algorithm("grpo", "grpo"),
    Algorithm("ppo", "gae", heads="value", groups=128, group_size=1, defaults=_PPO),
    Algorithm("rloo", "rloo"),
    Algorithm("reinforce++", "reinforce++"),
    Algorithm("remax", "remax", sample_strategy="remax"),
    Algorithm("opmd", "opmd", "opmd"),
    Algorithm("dapo", "grpo", sample_strategy="dapo", group_size=16, defaults=_DAPO),
    Algorithm("gspo", "grpo", "gspo", defaults=_GSPO),
    Algorithm("cispo", "grpo", "cispo", defaults={"clip_range_low": 1.0, "clip_range_high": 0.28}),
    Algorithm("gigpo", "gigpo"),
    Algorithm("rebn", "rebn", defaults={"gamma": 0.9}),
    Algorithm("mix", "grpo", "mix", "mix"),
    Algorithm("rft", loss="sft", sample_strategy="rft", group_size=32, defaults={"minibatch_size": 32}),
    Algorithm("sft", loss="sft", sample_strategy="default", schema="sft", group_size=1),
    Algorithm("dpo", loss="dpo", sample_strategy="dpo", schema="dpo", group_size=2, defaults=_DPO),
    Algorithm("ilql", "none", "ilql", "default", "ilql", "scored", groups=128, group_size=1, defaults=_ILQL),
)
for _algorithm in BUILT_IN:
    register_algorithm(_algorithm)
ALGORITHMS.add("reinforceplusplus", ALGORITHMS["reinforce++"])
