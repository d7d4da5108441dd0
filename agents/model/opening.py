"""Models and tokenizers from hub names and folders, or an error that names the cause."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
)
from transformers.utils import logging

from ...envs import UsageError


def end_ids(config: Any) -> list[int]:
    ends = getattr(config, "eos_token_id", None)
    return ends if isinstance(ends, list) else [] if ends is None else [ends]


def locate(name: str | os.PathLike[str]) -> str:
    path = Path(name).expanduser()
    if not path.is_dir() and (isinstance(name, os.PathLike) or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UsageError(f"there is no model folder {name}")
    # In full, since an adapter that is saved names its base model by it.
    return os.path.abspath(path) if path.is_dir() else str(name)


def _adapter_base(name: str) -> str | None:
    """The model that a folder's adapter was trained on, if it holds one."""
    if not (Path(name) / "adapter_config.json").is_file():
        return None
    from peft import PeftConfig

    with _opening(name):
        base = PeftConfig.from_pretrained(name).base_model_name_or_path
    if not base:
        raise UsageError(f"the adapter in {name} does not name its base model")
    return locate(base)


def load_tokenizer(name: str) -> Any:
    if not (Path(name) / "tokenizer_config.json").is_file():
        name = _adapter_base(name) or name
    tokenizer = _open(AutoTokenizer, name)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # without its files, transformers makes an empty one
        raise UsageError(f"{name} has no tokenizer: save one there, or name one")
    return tokenizer


def load_model(name: str, dtype: torch.dtype) -> Any:
    if base := _adapter_base(name):
        from peft import PeftModel, load_peft_weights

        with _opening(name):
            adapted = " ".join(load_peft_weights(name, "cpu"))
        model = load_model(base, dtype)
        if hasattr(model.base_model, "language_model") and "language_model" not in adapted:
            model = open_whole(AutoModelForCausalLM, base, dtype=dtype)  # It was trained on the text-only class.
        with _opening(name), warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            return PeftModel.from_pretrained(model, name, is_trainable=True)
    return open_whole(model_kind(name)[0], name, dtype=dtype)


def model_kind(name: str) -> tuple[Any, Any]:
    """The class that opens a model with all its parts, and the model's config."""
    shape = _open(AutoConfig, name)
    if shape.is_encoder_decoder:
        return AutoModelForSeq2SeqLM, shape
    has_tower = type(shape) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM, shape


def open_whole(kind: Any, name: str | Path, **options: Any) -> Any:
    """A model that has all its weights. transformers would make up random ones for any that its files lack."""
    with without_progress_bars():
        model, report = _open(kind, name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise UsageError(f"{name} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}")
    return model


def _open(kind: Any, name: str | Path, **options: Any) -> Any:
    with _opening(name):
        return kind.from_pretrained(name, trust_remote_code=False, **options)


@contextmanager
def _opening(name: str | Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:400]
        where = "" if Path(name).is_dir() else ", as a folder or from the hub"
        raise UsageError(f"cannot load the model {str(name)!r}{where}: {cause}") from error


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers draws a bar each time that it saves or loads, across the run's own lines."""
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
