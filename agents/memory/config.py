"""The settings of latent memory, and those that a saved one records. Nothing here loads torch."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ...envs import UsageError
from ..settings import Settings, option

FORMAT = 1
RECORD = "memory.json"


class MemoryConfig(Settings):
    """Latent memory for a frozen model. Naming the section, or any key of it, turns it on."""

    train: Literal["weaver", "trigger"] = "weaver"
    """The part that learns. Its actions are sampled, and the other part's are greedy."""
    trigger: bool = False
    """Let a trigger decide at each insertion point, instead of always inserting. Training it turns it on."""
    weights: Path | None = option(None, path="any")
    """The folder of a saved memory to start from, unless `model` is one."""
    prompt_latents_len: int = option(8, ge=1, le=256)
    """Latents inserted before a reply."""
    inference_latents_len: int = option(8, ge=1, le=256)
    """Latents inserted inside a reply, after a delimiter."""
    max_inference_aug_num: int = option(5, ge=0)
    """Most insertions inside one reply."""
    max_prompt_aug_num: int | None = option(None, ge=1)
    """Most turns of an episode that are learned from, picked at random; all if unset. Every turn gets its latents."""
    delimiters: list[Annotated[str, Field(min_length=1)]] = option([",", ".", "\n"])
    """An insertion point follows each token of a reply that ends in one of these."""
    weaver_model: Any = option(None, path="any")
    """A hub name or a folder, if the weaver is not built on the reasoner's weights."""
    trigger_model: Any = option(None, path="any")
    """The same for the trigger. It must have the reasoner's vocabulary."""
    r: int = option(16, ge=1)
    """Rank of the weaver's and the trigger's LoRA."""
    alpha: int = option(32, ge=1)
    """Their output is scaled by alpha / r."""
    target_modules: list[str] = option([])
    """Layers to adapt. If empty, q_proj and v_proj, or every linear layer in a model without them."""

    @model_validator(mode="after")
    def _activate_trigger(self) -> Self:
        if self.train == "trigger":
            self.trigger = True
        return self

    def draws(self, weaver_do_sample: bool | None, trigger_do_sample: bool | None) -> tuple[bool, bool]:
        """Whether the text is sampled, and whether the trigger's decisions are."""
        return (
            self.train == "weaver" if weaver_do_sample is None else weaver_do_sample,
            self.train == "trigger" if trigger_do_sample is None else trigger_do_sample,
        )


def is_memory(folder: Any) -> bool:
    return isinstance(folder, str | os.PathLike) and os.path.isfile(Path(folder).expanduser() / RECORD)


def read_record(folder: Any) -> dict[str, Any]:
    """What a saved memory says of itself: the name of its `reasoner`, and its `settings`."""
    if not is_memory(folder):
        raise UsageError(f"{folder} is not a saved memory: it has no {RECORD}")
    file = Path(folder).expanduser() / RECORD
    try:
        record = json.loads(file.read_bytes())
        if record["format"] != FORMAT:
            raise ValueError(f"its format is {record['format']!r}, and this turngym reads format {FORMAT}")
        return {"reasoner": str(record["reasoner"]), "settings": dict(record["settings"])}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"cannot read {file}: {error!r}") from None


def memory_settings(model: Any, given: Any) -> Any:
    """The `given` settings laid over those of the memory that they, or `model`, start from. None means no memory."""
    if isinstance(given, MemoryConfig):
        given = {key: getattr(given, key) for key in given.model_fields_set}
    if not isinstance(given, Mapping | None):
        return given  # for the config class to refuse
    if isinstance(held := getattr(model, "memory_config", None), MemoryConfig):
        return dict(held) | dict(given or {})
    if source := model if is_memory(model) else (given or {}).get("weights"):
        return read_record(source)["settings"] | dict(given or {})
    return given
