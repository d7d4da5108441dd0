"""Models that have a vision or audio tower beside their language model. They train on text, and are saved whole."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import cached_file

from .view import unwrap

_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_DECODER = ".language_model."


def towers_of(model: Any) -> dict[str, nn.Module]:
    """By name, the parts of a model that text never passes through."""
    model = unwrap(model)
    if model.config.is_encoder_decoder or model.config.get_text_config() is model.config:
        return {}
    text = {model.get_decoder(), model.get_output_embeddings()}

    def outside(module: nn.Module, prefix: str) -> dict[str, nn.Module]:
        if text.isdisjoint(module.modules()):
            return {prefix.removeprefix("."): module}
        children = () if module in text else module.named_children()
        return {name: part for child, each in children for name, part in outside(each, f"{prefix}.{child}").items()}

    return outside(model, "")


def processor_files(model: Any) -> dict[str, bytes]:
    """The settings of its processor, from where the model was loaded. Without them, a saved one takes no images."""
    if not (towers_of(model) and model.name_or_path):
        return {}
    missing_is_fine = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    found = {name: cached_file(model.name_or_path, name, **missing_is_fine) for name in _PROCESSOR_FILES}
    return {name: Path(file).read_bytes() for name, file in found.items() if file}


def under_own_names[T](saved: Mapping[str, T], names: Collection[str]) -> dict[str, T]:
    """Tensors by the names that they have in the whole model, if its language model alone saved them."""
    if not any(_DECODER in name for name in names) or any(_DECODER in key for key in saved):
        return dict(saved)
    return {key if "lm_head." in key else _with_decoder(key): value for key, value in saved.items()}


def _with_decoder(key: str) -> str:
    head, found, rest = key.rpartition("model.")
    return f"{head}model{_DECODER}{rest}" if found else key
