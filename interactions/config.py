"""The settings of a rollout."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from ..agents.settings import Settings, option
from ..agents.types import Sampling


class InteractionConfig(Settings):
    """Budgets and sampling for playing episodes."""

    max_turns: int = option(50, ge=1, game=True, elsewhere="max_tool_calling_iterations max_assistant_turns")
    """Most replies in an episode."""
    max_start_length: int | None = option(None, ge=1)
    """A first prompt of more tokens ends its episode as context_full; it is never cut."""
    max_prompt_length: int = option(4096, ge=2, game=True, elsewhere="max_length max_model_len seq_length")
    """Most tokens of context, history included, and at most the model's own limit."""
    max_response_length: int = option(
        512, ge=1, elsewhere="max_completion_length max_new_tokens max_tokens max_response_tokens"
    )
    """Most tokens in a reply."""
    max_obs_length: int | None = option(None, ge=2)
    """Cut observations after the first to this many tokens, ending in '...'."""
    temperature: float = option(1.0, ge=0)
    """Sampling temperature; 0 is greedy."""
    eval_temperature: float | None = option(None, ge=0)
    """The temperature for validation, if it differs."""
    top_p: float = option(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this much probability. Not for training."""
    top_k: int = option(0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all. Not for training."""
    stop_sequences: list[Annotated[str, Field(min_length=1)]] = option([])
    """A reply ends with the token that completes one of these."""
    history_turns: int | None = option(None, ge=0)
    """How many earlier turns the agent sees, besides the system message and the task; all if unset."""
    batch_size: int | None = option(None, ge=1, free=True)
    """Most episodes in flight; 512 if unset."""
    env_timeout: float = option(300, gt=0, free=True)
    """Seconds for one step of an environment."""
    reset_timeout: float = option(900, gt=0, free=True)
    """Seconds to construct and reset an environment."""
    weaver_do_sample: bool | None = None
    """With latent memory: sample the text, rather than take the likeliest. Unset follows the part being trained."""
    trigger_do_sample: bool | None = None
    """With latent memory: sample the decisions to insert it. Unset follows the part being trained."""
    output_dir: Path | None = option(None, flag=False)
    """Where a standalone manager writes episodes."""

    def sampling(self, validation: bool = False) -> Sampling:
        """How replies are drawn under these settings."""
        temperature = self.eval_temperature if validation and self.eval_temperature is not None else self.temperature
        stops = tuple(self.stop_sequences)
        return Sampling(temperature, self.top_p, self.top_k, stops, self.weaver_do_sample, self.trigger_do_sample)
