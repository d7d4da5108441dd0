"""Sampling through an object with MemGen's `generate(input_ids, attention_mask, generation_config)`.

It returns the prompt with its continuation, and no log-probs, so its episodes record NaN for them.
"""

import math
from typing import Any

import torch
from transformers import GenerationConfig

from ...envs import UsageError
from ..chat.chat import Chat
from ..model.padded import pad
from ..sampling.generation import Generation


class GenerateStepper:
    def __init__(self, actor: Any, chat: Chat) -> None:
        self.actor, self.chat = actor, chat

    def step(self, generations: list[Generation]) -> None:
        request, pad_id = generations[0].request, self.chat.pad_id
        generations = [generation for generation in generations if generation.request.sampling == request.sampling]
        if any(generation.legal is not None for generation in generations):
            raise UsageError("an agent that only has `generate` cannot keep to choices: load its transformers model")
        device = getattr(self.actor, "device", torch.device("cpu"))
        ids, mask = pad([generation.tokens for generation in generations], "left", device, pad_id)
        sampling = request.sampling
        drawing = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        config: Any = GenerationConfig(
            max_new_tokens=max(generation.max_tokens - len(generation.reply) for generation in generations),
            pad_token_id=pad_id,
            eos_token_id=sorted(self.chat.end_ids),
            do_sample=sampling.temperature > 0,
            repetition_penalty=1.0,  # what is left unset here is taken from the model's own settings
            **(drawing if sampling.temperature else {}),
        )
        config.weaver_do_sample = config.do_sample if sampling.sample_text is None else sampling.sample_text
        config.trigger_do_sample = bool(sampling.sample_inserts)
        output = self.actor.generate(input_ids=ids, attention_mask=mask, generation_config=config)
        for generation, reply in zip(generations, output[:, ids.shape[1] :].tolist(), strict=True):
            for token in reply:
                if not generation.stop:
                    generation.accept(token, math.nan)
            generation.stop = generation.stop or "length"
