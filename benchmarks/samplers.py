"""The peers for a rollout. Each is handed token ids, and pays for no template, tokenizer or environment."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, StoppingCriteria, StoppingCriteriaList

from .clock import Seconds, Steps, time_each
from .models import DEVICE, folder
from .workloads import Script, Workload, brief


def _load(workload: Workload, dtype: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder(workload.model), dtype=dtype, device_map=DEVICE).eval()


class _StopAt(StoppingCriteria):
    def __init__(self, ends: torch.Tensor) -> None:
        self.ends = ends

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        return input_ids.shape[1] >= self.ends


def lockstep(workload: Workload, steps: Steps, dtype: str) -> Seconds:
    """The usual loop: each turn, left-pad every live history and call `generate`."""
    model = _load(workload, dtype)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a new plan for every length

    def play(batch: list[Script]) -> None:
        histories = [list(script.prompt) for script in batch]
        for turn in range(max(len(script.action_lengths) for script in batch)):
            live = [i for i, script in enumerate(batch) if turn < len(script.action_lengths)]
            width = max(len(histories[i]) for i in live)
            ids = torch.tensor([[-1] * (width - len(histories[i])) + histories[i] for i in live], device=DEVICE)
            lengths = [batch[i].action_lengths[turn] for i in live]
            stop = StoppingCriteriaList([_StopAt(width + torch.tensor(lengths, device=DEVICE))])
            config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0, max_new_tokens=max(lengths))
            out = model.generate(ids.clamp_min(0), config, attention_mask=(ids >= 0).long(), stopping_criteria=stop)
            for row, i, length in zip(out[:, width:].tolist(), live, lengths, strict=True):
                histories[i] += row[:length] + batch[i].observations[turn]

    return {"rollout": time_each(play, [brief(steps[0]), *steps[1:]])}


def _player(
    submit: Callable[[str, list[int], int], object], finished: Callable[[], Iterable[tuple[str, list[int]]]]
) -> Callable[[list[Script]], None]:
    """Play through an engine that takes (name, prompt, length) requests. Every episode goes at its own pace."""
    names = map(str, itertools.count())

    def play(batch: list[Script]) -> None:
        waiting: dict[str, tuple[Script, int, list[int]]] = {}

        def ask(script: Script, turn: int, history: list[int]) -> None:
            if turn < len(script.action_lengths):
                waiting[name := next(names)] = script, turn, history
                submit(name, history, script.action_lengths[turn])

        for script in batch:
            ask(script, 0, list(script.prompt))
        while waiting:
            for name, tokens in finished():
                script, turn, history = waiting.pop(name)
                if len(tokens) != script.action_lengths[turn]:
                    raise RuntimeError(f"asked for {script.action_lengths[turn]} tokens and got {len(tokens)}")
                ask(script, turn + 1, history + tokens + script.observations[turn])

    return play


def batching(workload: Workload, steps: Steps, dtype: str, page: int = 16, batch_tokens: int = 2048) -> Seconds:
    """transformers' continuous batching, with prefix sharing."""
    from transformers import ContinuousBatchingConfig

    on_gpu = DEVICE == "cuda"
    config = ContinuousBatchingConfig(
        return_logprobs=True,
        max_memory_percent=0.5 if on_gpu else 0.15,
        max_batch_tokens=None if on_gpu else batch_tokens,
        page_size=256 if on_gpu else page,
        auto_switch_to_flash=on_gpu,
    )
    generation = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=workload.action_cap, eos_token_id=-1)
    model = _load(workload, dtype)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=config) as manager:

        def finished() -> list[tuple[str, list[int]]]:
            result = manager.get_result(timeout=600)
            return [(result.request_id, result.generated_tokens)]

        play = _player(lambda name, ids, n: manager.add_request(ids, request_id=name, max_new_tokens=n), finished)
        return {"rollout": time_each(play, steps if on_gpu else [brief(steps[0]), *steps[1:]])}


def vllm(workload: Workload, steps: Steps, dtype: str, block: int = 32) -> Seconds:
    """vLLM's engine in this process, which is faster than its server, with prefix caching."""
    from vllm import LLM, SamplingParams  # pyright: ignore[reportMissingImports]
    from vllm.sampling_params import RequestOutputKind  # pyright: ignore[reportMissingImports]

    on_cpu = {"block_size": block, "enforce_eager": True} if DEVICE == "cpu" else {}
    llm = LLM(folder(workload.model), dtype=dtype, skip_tokenizer_init=True, max_model_len=8192, **on_cpu)
    engine, final = llm.llm_engine, RequestOutputKind.FINAL_ONLY

    def submit(name: str, ids: list[int], length: int) -> None:
        sampling = SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, detokenize=False, output_kind=final)
        engine.add_request(name, {"prompt_token_ids": ids}, sampling)

    def finished() -> list[tuple[str, list[int]]]:
        return [(out.request_id, list(out.outputs[0].token_ids)) for out in engine.step() if out.finished]

    return {"rollout": time_each(_player(submit, finished), steps)}
