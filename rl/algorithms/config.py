"""The [algorithm] section of a run's settings."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from ...agents.settings import Settings
from ...envs.support.loading import suggestion
from ..registry import ADVANTAGES, ALGORITHMS, LOSSES, SAMPLE_STRATEGIES
from .records import Algorithm

Estimator = Literal["none", "k1", "k2", "k3", "abs"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Rows = Annotated[Any, AfterValidator(lambda rows: list(rows) if isinstance(rows, Iterator) else rows)]
"""A file or a sequence. An iterator is read at once, since rows are needed more than once."""


class AlgorithmConfig(Settings):
    """How episodes become updates. The named algorithm changes some of these defaults, and may add keys."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(default="grpo", frozen=True)
    """grpo, ppo, rloo, reinforce++, remax, opmd, dapo, gspo, cispo, gigpo, rebn, mix, rft, sft, dpo or ilql."""
    advantage: str = "grpo"
    """A registered advantage, in place of the algorithm's own."""
    loss: str = "ppo"
    """A registered loss, in place of the algorithm's own."""
    sample_strategy: str = "warmup"
    """A registered sample strategy, in place of the algorithm's own."""
    epochs: int = Field(default=1, ge=1)
    """Passes over each step's episodes."""
    minibatch_size: int = Field(default=0, ge=0)
    """Episodes, or pairs, for each optimizer step; 0 is all of the step's."""
    loss_agg_mode: Aggregation = "token-mean"
    """How token losses become one number. The fixed normalizer is interaction.max_prompt_length."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    clip_range_low: float = Field(default=0.2, ge=0)
    """The ratio is clipped below at 1 minus this."""
    clip_range_high: float = Field(default=0.2, ge=0)
    """The ratio is clipped above at 1 plus this."""
    clip_ratio_c: float = Field(default=3.0, ge=0)
    """Cap on the ratio where the advantage is negative; 0 is none."""
    importance_sampling: Literal["auto", "none", "token", "sequence"] = "auto"
    """Correct for the sampler's policy. auto is token for episodes that are stale or from vLLM, else none."""
    importance_threshold: float = Field(default=2.0, gt=0)
    """Cap on that correction."""
    kl_loss_fn: Estimator = "none"
    """Estimator of a KL term in the loss. Setting only kl_coef selects k2."""
    kl_penalty_fn: Estimator = "none"
    """Estimator of a KL penalty on token rewards."""
    kl_coef: float = Field(default=0.001, ge=0)
    """Weight of the KL terms."""
    kl_target: float = Field(default=0.0, ge=0)
    """Adapt kl_coef so that an episode's KL nears this; 0 keeps it fixed."""
    kl_horizon: int = Field(default=10000, ge=1)
    """The number of episodes over which kl_coef adapts."""
    gamma: Fraction = 1.0
    """Discount: by token for ppo, reinforce++ and ilql, by turn for gigpo and rebn."""
    epsilon: float = Field(default=1e-6, gt=0)
    """grpo, gigpo: added to a standard deviation before dividing."""
    std_cal_level: Literal["group", "batch"] = "group"
    """grpo: whose standard deviation divides."""
    cliprange_reward: float = Field(default=0.0, ge=0)
    """Clip each episode's reward to plus or minus this; 0 is none."""
    scale_reward: Literal["none", "running", "ref"] = "none"
    """Divide rewards by the standard deviation of all so far (running), or by ref_std (ref)."""
    ref_std: float = Field(default=0.0, ge=0)
    """For scale_reward ref; 0 takes the first step's."""
    num_layers_unfrozen: int = Field(default=-1, ge=-1)
    """Train only this many of the top blocks, and what follows them; -1 is the whole model. LoRA overrides it."""
    sft_warmup_steps: int = Field(default=0, ge=0)
    """The first steps train as sft, on sft_warmup_dataset."""
    sft_warmup_dataset: Rows = None
    """Episodes or chats for those steps."""
    lam: Fraction = 1.0
    """ppo: lambda of generalised advantage estimation."""
    vf_coef: float = Field(default=1.0, ge=0)
    """ppo: weight of the value loss."""
    cliprange_value: float = Field(default=0.2, gt=0)
    """ppo: how far a value may move in one step."""
    tau: float = Field(default=1.0, gt=0)
    """opmd: temperature. ilql: the expectile."""
    opmd_baseline: Literal["mean", "logavgexp"] = "mean"
    """opmd: what is subtracted from a reward."""
    mask_truncated: bool = False
    """dapo: learn nothing from a reply that was cut at its length limit."""
    penalty_factor: float = Field(default=0.0, ge=0)
    """dapo: the penalty for a reply that reaches max_response_length."""
    cache_length: int = Field(default=0, ge=0)
    """dapo: the penalty starts this many tokens before the limit; 0 is a fifth of it."""
    max_rounds: int = Field(default=4, ge=1)
    """dapo: most rounds of play in a step, to find enough groups whose rewards differ."""
    omega: float = 1.0
    """gigpo: weight of the turn's advantage beside the episode's."""
    fnorm: Literal["none", "std"] = "none"
    """gigpo: whether to divide by the standard deviation."""
    mu: Fraction = 0.1
    """mix: weight of the loss on expert rows."""
    expert_data_ratio: float = Field(default=0.5, gt=0)
    """mix: expert rows for each episode played."""
    n_improve_steps: int = Field(default=4, ge=1)
    """rft: steps from one round of play to the next."""
    start_percentile: Fraction = 0.7
    """rft: the quantile of reward that a sample must reach, just after a round."""
    end_percentile: Fraction = 0.95
    """rft: the quantile that this rises towards."""
    beta: float = Field(default=0.0, ge=0)
    """dpo: scale of the implicit reward. ilql: how much advantages weigh cloning."""
    label_smoothing: float = Field(default=0.0, ge=0, le=0.5)
    """dpo: the chance that a label is wrong."""
    cql_scale: float = Field(default=0.1, ge=0)
    """ilql: weight of the conservative term."""
    awac_scale: float = Field(default=1.0, ge=0)
    """ilql: weight of cloning."""
    alpha: Fraction = 0.1
    """ilql: how far the target heads move at each sync."""
    steps_for_target_q_sync: int = Field(default=5, ge=1)
    """ilql: optimizer steps between syncs."""
    two_qs: bool = True
    """ilql: train two Q heads and trust the lesser."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, values: Any) -> Any:
        given = {"name": values} if isinstance(values, str) else values
        if not isinstance(given, Mapping):
            return values
        record: Algorithm = ALGORITHMS[str(given.get("name", "grpo"))]
        merged = record.default_config() | dict(given) | {"name": record.name}
        known = {*cls.model_fields, *record.defaults}
        for key in sorted(merged.keys() - known):
            raise ValueError(f"unknown key {key!r}{suggestion(key, known)}")
        for key, parts in ("advantage", ADVANTAGES), ("loss", LOSSES), ("sample_strategy", SAMPLE_STRATEGIES):
            if given.get(key, "none") not in ("none", getattr(record, key)):
                parts[str(given[key])]
        if given.keys() & {"kl_coef", "kl_target"} and not merged.keys() & {"kl_loss_fn", "kl_penalty_fn"}:
            merged["kl_loss_fn"] = "k2"
        return merged

    @model_validator(mode="after")
    def _drop_weightless_kl(self) -> Self:
        if not self.kl_coef:
            self.kl_loss_fn = self.kl_penalty_fn = "none"
        return self

    @classmethod
    def changes(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Of resolved `values`, the name and those that are not the named algorithm's defaults."""
        defaults = dict(cls(name=values["name"]), name=None)
        return {key: value for key, value in values.items() if key not in defaults or value != defaults[key]}

    @property
    def record(self) -> Algorithm:
        return ALGORITHMS[self.name]

    @property
    def use_reference(self) -> bool:
        return self.record.schema == "dpo" or (self.kl_loss_fn, self.kl_penalty_fn) != ("none", "none")
