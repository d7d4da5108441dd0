"""The [algorithm] section of a run's settings."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from ...agents.settings import Settings, keys_with, option
from ...envs import UsageError
from ...envs.support.loading import suggestion
from ..registry import ADVANTAGES, ALGORITHMS, LOSSES, SAMPLE_STRATEGIES
from .records import BUILT_IN, Algorithm

Estimator = Literal["none", "k1", "k2", "k3", "abs"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
Fraction = Annotated[float, Field(ge=0, le=1)]
RowSource = Annotated[Any, AfterValidator(lambda rows: list(rows) if isinstance(rows, Iterator) else rows)]
"""A file or a sequence. An iterator is read at once, since rows are needed more than once."""

_PARTS = {"advantage": ADVANTAGES, "loss": LOSSES, "sample_strategy": SAMPLE_STRATEGIES}


class AlgorithmConfig(Settings):
    """How episodes become updates. The named algorithm changes some of these defaults, and may add keys."""

    model_config = ConfigDict(extra="allow")

    name: Annotated[str, Field(frozen=True)] = option(
        "grpo", flag="--algorithm", elsewhere="algo adv_estimator algorithm_type"
    )
    """grpo, ppo, rloo, reinforce++, remax, opmd, dapo, gspo, cispo, gigpo, rebn, mix, rft, sft, dpo or ilql."""
    advantage: str = "grpo"
    """A registered advantage, in place of the algorithm's own."""
    loss: str = "ppo"
    """A registered loss, in place of the algorithm's own."""
    sample_strategy: str = "warmup"
    """A registered sample strategy, in place of the algorithm's own."""
    epochs: int = option(1, ge=1, elsewhere="num_iterations ppo_epochs")
    """Passes over each step's episodes."""
    minibatch_size: int = option(0, ge=0, elsewhere="ppo_mini_batch_size")
    """Episodes, or pairs, for each optimizer step; 0 is all of the step's."""
    loss_agg_mode: Aggregation = "token-mean"
    """How token losses become one number. The fixed normalizer is interaction.max_prompt_length."""
    entropy_coef: float = 0.0
    """Weight of the entropy bonus."""
    clip_range_low: float = option(
        0.2, ge=0, only_for="loss:ppo,mix,gspo,cispo", elsewhere="epsilon clip_ratio_low cliprange"
    )
    """The ratio is clipped below at 1 minus this."""
    clip_range_high: float = option(
        0.2, ge=0, only_for="loss:ppo,mix,gspo,cispo", elsewhere="epsilon_high clip_ratio_high cliprange"
    )
    """The ratio is clipped above at 1 plus this."""
    clip_ratio_c: float = option(3.0, ge=0, only_for="loss:ppo,mix")
    """Cap on the ratio where the advantage is negative; 0 is none."""
    importance_sampling: Literal["auto", "none", "token", "sequence"] = "auto"
    """Correct for the sampler's policy. auto is token for episodes that are stale or from vLLM, else none."""
    importance_threshold: float = option(2.0, gt=0)
    """Cap on that correction."""
    kl_loss_fn: Estimator = "none"
    """Estimator of a KL term in the loss. Setting only kl_coef selects k2."""
    kl_penalty_fn: Estimator = option("none", only_for="advantage")
    """Estimator of a KL penalty on token rewards."""
    kl_coef: float = option(0.001, ge=0, elsewhere="beta kl_loss_coef init_kl_coef")
    """Weight of the KL terms."""
    kl_target: float = option(0.0, ge=0, only_for="advantage")
    """Adapt kl_coef so that an episode's KL nears this; 0 keeps it fixed."""
    kl_horizon: int = option(10000, ge=1)
    """The number of episodes over which kl_coef adapts."""
    gamma: Fraction = option(1.0, only_for="advantage:gae,reinforce++,rebn,gigpo loss:ilql")
    """Discount: by token for ppo, reinforce++ and ilql, by turn for gigpo and rebn."""
    epsilon: float = option(1e-6, gt=0, only_for="advantage:grpo,gigpo")
    """grpo, gigpo: added to a standard deviation before dividing."""
    std_cal_level: Literal["group", "batch"] = option("group", only_for="advantage:grpo")
    """grpo: whose standard deviation divides."""
    cliprange_reward: float = option(0.0, ge=0, only_for="advantage")
    """Clip each episode's reward to plus or minus this; 0 is none."""
    scale_reward: Literal["none", "running", "ref"] = option("none", only_for="advantage")
    """Divide rewards by the standard deviation of all so far (running), or by ref_std (ref)."""
    ref_std: float = option(0.0, ge=0, only_for="advantage")
    """For scale_reward ref; 0 takes the first step's."""
    num_layers_unfrozen: int = option(-1, ge=-1)
    """Train only this many of the top blocks, and what follows them; -1 is the whole model. LoRA overrides it."""
    sft_warmup_steps: int = option(0, ge=0)
    """The first steps train as sft, on sft_warmup_dataset."""
    sft_warmup_dataset: RowSource = option(None, path="any")
    """Episodes or chats for those steps."""
    lam: Fraction = option(1.0, only_for="advantage:gae")
    """ppo: lambda of generalised advantage estimation."""
    vf_coef: float = option(1.0, ge=0, only_for="advantage:gae")
    """ppo: weight of the value loss."""
    cliprange_value: float = option(0.2, gt=0, only_for="advantage:gae")
    """ppo: how far a value may move in one step."""
    tau: float = option(1.0, gt=0, only_for="advantage:opmd loss:opmd,ilql")
    """opmd: temperature. ilql: the expectile."""
    opmd_baseline: Literal["mean", "logavgexp"] = option("mean", only_for="advantage:opmd")
    """opmd: what is subtracted from a reward."""
    mask_truncated: bool = option(False, only_for="advantage")
    """dapo: learn nothing from a reply that was cut at its length limit."""
    penalty_factor: float = option(0.0, ge=0, only_for="advantage")
    """dapo: the penalty for a reply that reaches max_response_length."""
    cache_length: int = option(0, ge=0, only_for="advantage")
    """dapo: the penalty starts this many tokens before the limit; 0 is a fifth of it."""
    max_rounds: int = option(4, ge=1, only_for="sample_strategy:dapo")
    """dapo: most rollouts in a step, to find enough groups whose rewards differ."""
    omega: float = option(1.0, only_for="advantage:gigpo")
    """gigpo: weight of the turn's advantage beside the episode's."""
    fnorm: Literal["none", "std"] = option("none", only_for="advantage:gigpo")
    """gigpo: whether to divide by the standard deviation."""
    mu: Fraction = option(0.1, only_for="loss:mix")
    """mix: weight of the loss on expert rows."""
    expert_data_ratio: float = option(0.5, gt=0, only_for="sample_strategy:mix")
    """mix: expert rows for each episode played."""
    n_improve_steps: int = option(4, ge=1, only_for="sample_strategy:rft")
    """rft: steps from one rollout to the next."""
    start_percentile: Fraction = option(0.7, only_for="sample_strategy:rft")
    """rft: the quantile of reward that a sample must reach, just after a rollout."""
    end_percentile: Fraction = option(0.95, only_for="sample_strategy:rft")
    """rft: the quantile that this rises towards."""
    beta: float = option(0.0, ge=0, only_for="loss:dpo,ilql")
    """dpo: scale of the implicit reward. ilql: how much advantages weigh cloning."""
    label_smoothing: float = option(0.0, ge=0, le=0.5, only_for="loss:dpo")
    """dpo: the chance that a label is wrong."""
    cql_scale: float = option(0.1, ge=0, only_for="loss:ilql")
    """ilql: weight of the conservative term."""
    awac_scale: float = option(1.0, ge=0, only_for="loss:ilql")
    """ilql: weight of cloning."""
    alpha: Fraction = option(0.1, only_for="loss:ilql")
    """ilql: how far the target heads move at each sync."""
    steps_for_target_q_sync: int = option(5, ge=1, only_for="loss:ilql")
    """ilql: optimizer steps between syncs."""
    two_qs: bool = option(True, only_for="loss:ilql")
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
        for key, parts in _PARTS.items():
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

    @property
    def parts(self) -> dict[str, str]:
        """The name of each kind of part. The advantage gae is also registered as ppo."""
        parts = {kind: getattr(self, kind) for kind in _PARTS}
        return parts | {"advantage": "gae"} if self.advantage == "ppo" else parts

    @property
    def is_built_in(self) -> bool:
        """Whether all of its parts are. What a user's own part needs and reads is not known."""
        return all(any(part == getattr(each, kind) for each in BUILT_IN) for kind, part in self.parts.items())

    def check(self) -> None:
        """Raise `UsageError` for parts that do not fit together, and for options that nothing would read."""
        if self.is_built_in:
            self._check_parts()
            self._check_options()
        if self.sft_warmup_steps and self.sft_warmup_dataset is None:
            raise UsageError("algorithm.sft_warmup_steps needs algorithm.sft_warmup_dataset")
        if self.sft_warmup_steps and self.sample_strategy == "default":
            raise UsageError('the sample strategy "default" has no warm-up; set algorithm.sample_strategy to "warmup"')

    def _check_parts(self) -> None:
        """Advantages, losses and strategies can be swapped, but some need one another."""
        (advantage, loss, strategy), record = self.parts.values(), self.record
        plays, uses = record.schema == "experience", "needs" if advantage == "none" else "would ignore"
        rules = [
            (advantage == "gae" and not record.use_critic, f"the advantage {self.advantage} needs a value head"),
            (record.use_critic and advantage != "gae", "its value head learns only from the advantage gae"),
            (advantage == "remax" and strategy != "remax", "the advantage remax needs the sample strategy remax"),
            (advantage != "none" and (not plays or strategy == "rft"), "its rows are data, which has no advantages"),
            ((advantage == "none") != (loss in ("sft", "dpo", "ilql")), f"the loss {loss} {uses} an advantage"),
            (loss == "dpo" and record.schema != "dpo", "the loss dpo needs pairs"),
            (loss == "ilql" and record.heads != "ilql", "the loss ilql needs Q heads"),
            ((loss == "mix") != (strategy == "mix"), "the loss mix and the sample strategy mix need each other"),
            (not plays and strategy in ("dapo", "remax", "rft"), f"the strategy {strategy} plays, and it does not"),
        ]
        for cause in (cause for broken, cause in rules if broken):
            raise UsageError(f"the parts of {record.name} do not fit together as they are set: {cause}")

    def _check_options(self) -> None:
        """Other libraries have `beta` and `epsilon` too, with other meanings."""
        readers = keys_with("only_for", AlgorithmConfig)
        unread = {key for key, parts in readers.items() if not any(map(self._has, parts.split()))}
        unread |= set() if self.use_reference or not self.kl_coef else {"kl_coef", "kl_target"}
        hint = {"beta": "; the weight of a KL term is kl_coef", "kl_coef": " without a kl_loss_fn or kl_penalty_fn"}
        for key in sorted(unread & self.changes(self.model_dump(include=unread | {"name"})).keys()):
            raise UsageError(f"{self.name} would ignore algorithm.{key}{hint.get(key, '')}")
        if self.epsilon >= 0.1:
            raise UsageError("algorithm.epsilon only guards a division; clip_range_low and _high clip the ratio")

    def _has(self, part: str) -> bool:
        """Whether it has any part of a kind, as in "advantage", or one of those named, as in "loss:dpo,ilql"."""
        kind, _, names = part.partition(":")
        return self.parts[kind] in names.split(",") if names else self.parts[kind] != "none"
