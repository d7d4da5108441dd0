"""The peer for an update: TRL, with fp32 weights under autocast, fused AdamW and no activation checkpointing."""

import itertools
import random
import tempfile
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from .clock import Seconds, Steps, now
from .dialogues import conversations, preferences
from .models import DEVICE, folder, tokenizer_in
from .workloads import Workload, brief


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(now())

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.marks.append(now())


def _train(
    trainer: Any, config: Any, path: str, steps: Steps, dtype: str, micro_batch: int, options: dict, **parts: Any
) -> Seconds:
    clock, tokenizer = _Clock(), tokenizer_in(path)
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id, tokenizer.eos_token_id = 0, 1
    micro_batch = min(micro_batch, len(steps[0]))
    with tempfile.TemporaryDirectory() as output:
        arguments = config(
            output,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(steps[0]) // micro_batch,
            max_steps=len(steps),
            bf16=dtype == "bfloat16",
            gradient_checkpointing=False,
            use_cpu=DEVICE == "cpu",
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            **options,
        )
        model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
        trainer(model, args=arguments, processing_class=tokenizer, callbacks=[clock], **parts).train()
    return {"update": [end - start for start, end in itertools.pairwise(clock.marks)]}


def grpo(workload: Workload, steps: Steps, dtype: str, micro_batch: int = 4) -> Seconds:
    """The update alone: the rollouts are handed over ready-made."""
    rng, ready = random.Random(0), []
    for batch in [brief(steps[0]), *steps[1:]]:
        start, episodes = len(batch[0].prompt), [script.played(rng) for script in batch]
        ready.append(
            {
                "prompt_ids": [tokens[:start] for tokens, _ in episodes],
                "completion_ids": [tokens[start:] for tokens, _ in episodes],
                "env_mask": [mask[start:] for _, mask in episodes],
                "logprobs": [[-11.0] * (len(tokens) - start) for tokens, _ in episodes],
            }
        )
    # TRL refuses groups of one. The size of a group changes the advantages, not the work.
    options = {"num_generations": max(2, workload.group_size), "max_completion_length": 8192}
    parts = {
        "reward_funcs": lambda prompts, **_: [rng.random() for _ in prompts],
        "rollout_func": lambda prompts, trainer: ready.pop(0),
        "train_dataset": Dataset.from_dict({"prompt": [""] * len(steps[0]) * len(steps)}),
    }
    return _train(GRPOTrainer, GRPOConfig, folder(workload.model), steps, dtype, micro_batch, options, **parts)


def sft(workload: Workload, steps: Steps, dtype: str, micro_batch: int = 4, **options: Any) -> Seconds:
    """Each step is one pass over the same conversations, with the loss on the assistant's tokens."""
    options |= {"assistant_only_loss": True, "max_length": None}
    data = Dataset.from_list(conversations(steps[1]))
    path = folder(workload.model, chat=True)
    return _train(SFTTrainer, SFTConfig, path, steps, dtype, micro_batch, options, train_dataset=data)


def dpo(workload: Workload, steps: Steps, dtype: str, micro_batch: int = 2, **options: Any) -> Seconds:
    """Each step is one pass over the same pairs, the reference model's forward pass included."""
    options |= {"max_length": None}
    path = folder(workload.model, chat=True)
    parts = {
        "train_dataset": Dataset.from_list(preferences(steps[1])),
        "ref_model": AutoModelForCausalLM.from_pretrained(path, dtype=dtype),
    }
    return _train(DPOTrainer, DPOConfig, path, steps, dtype, micro_batch, options, **parts)
