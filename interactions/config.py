"""The settings of a rollout."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ..agents.settings import Settings


class InteractionConfig(Settings):
    """Budgets and sampling for playing episodes."""

    max_turns: int = Field(default=50, ge=1)
    """Most replies in an episode."""
    max_start_length: int | None = Field(default=None, ge=1)
    """A first prompt of more tokens ends its episode as context_full; it is never cut."""
    max_prompt_length: int = Field(default=4096, ge=2)
    """Most tokens of context, history included, and at most the model's own limit."""
    max_response_length: int = Field(default=512, ge=1)
    """Most tokens in a reply."""
    max_obs_length: int | None = Field(default=None, ge=2)
    """Cut observations after the first to this many tokens, ending in '...'."""
    temperature: float = Field(default=1.0, ge=0)
    """Sampling temperature; 0 is greedy."""
    eval_temperature: float | None = Field(default=None, ge=0)
    """The temperature for validation, if it differs."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this much probability. Not for training."""
    top_k: int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all. Not for training."""
    stop_sequences: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    """A reply ends with the token that completes one of these."""
    history_turns: int | None = Field(default=None, ge=0)
    """How many earlier turns the agent sees, besides the system message and the task; all if unset."""
    batch_size: int | None = Field(default=None, ge=1)
    """Most episodes in flight; 512 if unset."""
    env_timeout: float = Field(default=300, gt=0)
    """Seconds for one step of an environment."""
    reset_timeout: float = Field(default=900, gt=0)
    """Seconds to construct and reset an environment."""
    weaver_do_sample: bool | None = None
    """With latent memory: sample the text, rather than take the likeliest. Unset follows the part being trained."""
    trigger_do_sample: bool | None = None
    """With latent memory: sample the decisions to insert it. Unset follows the part being trained."""
    output_dir: Path | None = None
    """Where a standalone manager writes episodes."""
