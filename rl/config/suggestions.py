"""From a name that is no setting to the settings that it may mean: for keys in files and Python, and for flags."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from ...envs import UsageError
from ..registry import ALGORITHMS

OTHER_NAMES = {
    "model": "model_path model_name model_name_or_path",
    "tasks": "dataset train_dataset train_files prompts taskset",
    "reward": "reward_fn reward_funcs custom_reward_function",
    "groups": "train_batch_size batch_size num_rollouts",
    "group_size": "num_generations repeat_times n",
    "steps": "max_steps total_steps total_training_steps num_train_epochs total_epochs",
    "output_dir": "output checkpoint_dir checkpoint_root_dir default_local_dir",
    "save_interval": "save_steps save_freq checkpoint_interval",
    "eval_interval": "eval_steps test_freq",
    "keep_checkpoints": "save_total_limit",
    "token_budget": "per_device_train_batch_size gradient_accumulation_steps ppo_max_token_len_per_gpu",
    "trackers": "report_to logger tracker",
    "backend": "use_vllm",
    "dtype": "bf16",
    "interaction.max_turns": "max_tool_calling_iterations max_assistant_turns",
    "interaction.max_response_length": "max_completion_length max_new_tokens max_tokens max_response_tokens",
    "interaction.max_prompt_length": "max_length max_model_len seq_length",
    "eval.tasks": "eval_dataset val_files eval_prompts eval_tasksets",
    "algorithm.name": "algo adv_estimator algorithm_type",
    "algorithm.epochs": "num_iterations ppo_epochs",
    "algorithm.minibatch_size": "ppo_mini_batch_size",
    "algorithm.kl_coef": "beta kl_loss_coef init_kl_coef",
    "algorithm.clip_range_low": "epsilon clip_ratio_low cliprange",
    "algorithm.clip_range_high": "epsilon_high clip_ratio_high cliprange",
    "optimizer.lr": "learning_rate",
    "optimizer.schedule": "lr_scheduler_type",
    "optimizer.max_grad_norm": "grad_clip",
    "lora.r": "lora_rank use_peft peft_config",
}
"""What other libraries call a setting, or have in its place. These are only suggested, since their units may differ."""


def refuse_unknown_keys(values: Mapping[str, Any], known: Collection[str]) -> None:
    """A section knows only its own keys. With all the `known` dotted names, this can say where a key belongs."""
    for key in sorted(values.keys() - {name.partition(".")[0] for name in known}):
        raise UsageError(f"unknown key {key!r}{question([*map(repr, near_settings(key, known))])}")
    added = {f"algorithm.{key}" for record in ALGORITHMS.parts.values() for key in record.defaults}
    for table in sorted({name.partition(".")[0] for name in known if "." in name}):
        for key in values[table] if isinstance(values.get(table), Mapping) else ():
            if f"{table}.{key}" not in {*known, *added} and (meant := same_settings(key, known)):
                above = "; it belongs at the top level, above the first [table]"
                raise UsageError(
                    f"[{table}] unknown key {key!r}{above if key in known else question([*map(repr, meant)])}"
                )


def same_settings(name: str, known: Collection[str]) -> list[str]:
    """Of the `known` dotted names, those that are `name` in another section, or in another library."""
    key = _key(name)
    found = [ours for ours, theirs in OTHER_NAMES.items() if key in theirs.split() and ours in known]
    return found + [each for each in known if key in (_key(each), each.replace(".", "_"))]


def near_settings(name: str, known: Collection[str]) -> list[str]:
    """Those of `same_settings`, or else the nearest in spelling: first in the section named, then anywhere."""
    if same := same_settings(name, known):
        return same
    neighbours = [each for each in known if each.rpartition(".")[0] == name.rpartition(".")[0]]
    for among in neighbours, known:
        if nearest := difflib.get_close_matches(_key(name), map(_key, among), n=1, cutoff=0.75):
            return [each for each in among if _key(each) == nearest[0]]
    return []


def question(meant: list[str]) -> str:
    """The end of a message that offers these."""
    return f"; did you mean {' or '.join(meant)}?" if meant else ""


def _key(name: str) -> str:
    return name.rpartition(".")[2]
