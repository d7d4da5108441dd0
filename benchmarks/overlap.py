"""What `sync_offset = 1` gains where environments take as long as the update: `python -m benchmarks.overlap`.

The model is tiny. Environments sleep, and so does each update, as a host does while a GPU computes.
"""

import json
import statistics
import tempfile
import time

import gymnasium
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from turngym.rl import TrainConfig, Trainer

SECONDS, STEPS = 2.0, 12


class Sleeper(gymnasium.Env):
    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[str, dict]:
        return "a", {"choices": ["a", "b"]}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        time.sleep(SECONDS)
        return "", float(action == "a"), True, False, {}


def step_times(offset: int) -> list[float]:
    words = Tokenizer(models.WordLevel({"<end>": 0, "a": 1, "b": 2}, "a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=3, eos_token_id=0, **shape))
    with tempfile.TemporaryDirectory() as folder:
        run = {"steps": STEPS, "groups": 4, "eval_interval": 0, "sync_offset": offset, "output_dir": folder}
        trainer = Trainer(TrainConfig(model=model, tokenizer=tokenizer, env=Sleeper, **run))
        trainer.observers.clear()
        trainer.learner.optimizer.adamw.register_step_pre_hook(lambda *_: time.sleep(SECONDS))
        return [line["time/rollout"] + line["time/update"] for line in trainer.learn()]


if __name__ == "__main__":
    in_step, ahead = map(statistics.fmean, (step_times(0), step_times(1)))
    print(json.dumps({"in_step": in_step, "one_step_ahead": ahead, "gain": in_step / ahead}))
