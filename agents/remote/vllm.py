"""An agent that samples on vLLM servers, which are spoken to in token ids.

A server samples only while it is known to hold the current weights. One that fails is left out until a later sync has
proved it again, and its requests go to another: an answer arrives whole or not at all, so a retry changes no episode.

Free text is drawn by the server. Where the next token is restricted, the server only scores the legal ones, once for
all the episodes that stand there, and each draws its own as it would from the built-in sampler.
"""

import asyncio
import itertools
import shlex
import statistics
import sys
import tempfile
import time
import uuid
import warnings
import weakref
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from ...envs import UsageError
from ...envs.support.background import in_thread
from ...envs.support.variables import with_variables
from ..chat.chat import Chat
from ..sampling.drawing import sample
from ..sampling.generation import Generation
from ..token_agent import TokenAgent
from ..types import Transcript
from .vllm_server import OwnServer, Server

_MOST_SCORED = 128
"""vLLM's limit on `logprob_token_ids`."""
_MOST_KEPT = 1024
"""How many of the latest contexts keep their scores."""
_PLAIN = {"logprobs": 0, "return_token_ids": True, "min_p": 0.0, "repetition_penalty": 1.0}
_PLAIN |= {"temperature": 1.0, "top_p": 1.0, "top_k": 0}
"""A server fills in what a request leaves out, from the model's generation_config."""
_MOST_STOPS = 4
"""vLLM refuses more stop strings. The generation ends at any of them, so these only save work."""
_TRUSTED = 2.0
"""Seconds from one look at the label of a server's weights to the next. No server restarts faster."""


@dataclass(frozen=True)
class Probe:
    """Some tokens, and the log-prob that the trainer gives each but the first."""

    tokens: list[int]
    logprobs: list[float]
    tolerance: float


@dataclass
class _Scores:
    """Of the legal tokens after one context. The first episode to need them asks, and the others wait for it."""

    asking: asyncio.Lock = field(default_factory=asyncio.Lock)
    logprobs: torch.Tensor | None = None


class VllmSampler(AbstractContextManager["VllmSampler"]):
    """Episodes are dealt to the servers in turn, and each stays with the one that has its prefix cached."""

    def __init__(self, context: int) -> None:
        self.servers: list[Server] = []
        self._context, self._label = context, ""
        self._troubles: dict[Server, str] = {}
        self._labelled: dict[Server, float] = {}
        """When each was last seen to have the label."""
        self._proofs: dict[Server, tuple[Probe, list[float]]] = {}
        self._homes = weakref.WeakKeyDictionary[Transcript, Server]()
        self._dealt = itertools.count()
        self._scores: dict[Hashable, _Scores] = {}

    def __exit__(self, *error: object) -> None:
        self._scores = {}

    async def complete(self, generation: Generation) -> None:
        while not generation.stop:
            if generation.legal is None:
                await self._write(generation)
            else:
                await self._pick(generation, sorted(generation.legal))

    async def _write(self, generation: Generation) -> None:
        sampling, room = generation.request.sampling, generation.max_tokens - len(generation.reply)
        body = {"prompt": generation.tokens, "seed": generation.random.getrandbits(63), "max_tokens": room}
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        body |= {"stop": generation.stop_sequences[:_MOST_STOPS], "skip_special_tokens": False}
        body |= {"stop_token_ids": list(generation.end_ids), "ignore_eos": True}
        answer = await self._ask(generation.request.transcript, body)
        for token, logprob in zip(answer["token_ids"], answer["logprobs"]["token_logprobs"], strict=True):
            length = len(generation.tokens)
            generation.accept(token, logprob)
            # The server sampled on freely, which counts only as long as the generation did the same.
            if generation.stop or generation.legal is not None or len(generation.tokens) > length + 1:
                break

    async def _pick(self, generation: Generation, legal: list[int]) -> None:
        key = asyncio.get_running_loop(), tuple(generation.tokens), generation.legal
        scores = self._scores.setdefault(key, _Scores())
        if len(self._scores) > _MOST_KEPT:
            del self._scores[next(iter(self._scores))]
        async with scores.asking:
            if scores.logprobs is None:
                scores.logprobs = await self._score(generation, legal)
        uniform = torch.tensor([generation.random.random()], dtype=torch.float64)
        pick, logprob = sample(scores.logprobs, uniform, generation.request.sampling)
        generation.accept(legal[int(pick)], float(logprob))

    async def _score(self, generation: Generation, tokens: list[int]) -> torch.Tensor:
        """The log-prob of each of `tokens` as the next one, out of the whole vocabulary.  -> [1, C]"""
        body, scores = {"prompt": generation.tokens, "max_tokens": 1, "return_tokens_as_token_ids": True}, {}
        for start in range(0, len(tokens), _MOST_SCORED):
            body["logprob_token_ids"] = tokens[start : start + _MOST_SCORED]
            answer = await self._ask(generation.request.transcript, body)
            scores |= answer["logprobs"]["top_logprobs"][0]
        return torch.tensor([[scores[f"token_id:{token}"] for token in tokens]])

    async def _ask(self, episode: Transcript, body: dict[str, Any]) -> dict[str, Any]:
        while True:
            live = self._live()
            if self._homes.get(episode) not in live:
                self._homes[episode] = live[next(self._dealt) % len(live)]
            server = self._homes[episode]
            try:
                await self._check_label(server)
                answer = (await server.acall("/v1/completions", _PLAIN | body | {"model": server.model}))["choices"][0]
                if answer["finish_reason"] not in ("stop", "length") or not answer["token_ids"]:
                    raise ConnectionError(f"{server.name} gave up on a request ({answer['finish_reason']})")
                if server not in self._troubles:  # Another request may have found it out meanwhile.
                    return answer
            except ConnectionError as error:
                self._leave_out(server, error)

    async def _check_label(self, server: Server) -> None:
        if time.monotonic() - self._labelled[server] > _TRUSTED:
            if (await server.acall("/weight_info"))["weight_version"] != self._label:
                raise ConnectionError(f"{server.name} has other weights now: it restarted, or serves another run")
            self._labelled[server] = time.monotonic()

    def _live(self) -> list[Server]:
        if live := [server for server in self.servers if server not in self._troubles]:
            return live
        raise ConnectionError("no vLLM server is left:\n" + "\n".join(self._troubles.values()))

    def _leave_out(self, server: Server, error: Exception) -> None:
        if server not in self._troubles:
            self._troubles[server] = str(error)
            if any(other not in self._troubles for other in self.servers):
                warnings.warn(f"going on with the other servers, since {error}", stacklevel=1)

    def sync(self, weights: Path | None, adapter: bool = False, probe: Probe | None = None) -> None:
        """Load a folder into every server, and prove it. Without one, they keep what they have just started with."""
        self._label = f"turngym-{uuid.uuid4().hex}"
        servers = [server for server in self.servers if not server.silent]  # or every sync would wait for it again
        syncs = {server: in_thread(partial(self._sync, server, weights, adapter, probe)) for server in servers}
        for server, done in syncs.items():
            try:
                done.result()
                self._troubles.pop(server, None)
            except ConnectionError as error:
                self._leave_out(server, error)
        self._live()

    def _sync(self, server: Server, weights: Path | None, adapter: bool, probe: Probe | None) -> None:
        if server not in self._labelled:
            server.wait_until_up()
        models = server.call("/v1/models")["data"]
        base = next(model for model in models if not model.get("parent"))
        if base["max_model_len"] < self._context:
            raise UsageError(
                f"{server.name} takes {base['max_model_len']} tokens, and an episode may reach {self._context}; "
                "raise its --max-model-len, or lower interaction.max_prompt_length"
            )
        for model in models:
            if model.get("parent") and model["id"].startswith("turngym-"):
                server.call("/v1/unload_lora_adapter", {"lora_name": model["id"]})
        server.model = self._label if adapter else base["id"]
        if adapter:
            server.call("/v1/load_lora_adapter", {"lora_name": self._label, "lora_path": str(weights)})
        elif weights:
            server.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(weights)}})
        if not server.call("/reset_prefix_cache?reset_running_requests=true", {})["success"]:
            raise ConnectionError(f"{server.name} could not reset its prefix cache")
        server.call("/update_weight_version", {"new_version": self._label})
        self._labelled[server] = time.monotonic()
        if probe:
            self._prove(server, probe)

    def _prove(self, server: Server, probe: Probe) -> None:
        body = {"model": server.model, "prompt": probe.tokens, "prompt_logprobs": 0, "max_tokens": 1, "logprobs": 0}
        answer = server.call("/v1/completions", body | {"allowed_token_ids": probe.tokens[:1]})["choices"][0]
        if abs(answer["logprobs"]["token_logprobs"][0]) > 1e-4:  # The only allowed token must be certain.
            raise UsageError(f"{server.name} must be started with --logprobs-mode processed_logprobs")
        pairs = zip(answer["prompt_logprobs"][1:], probe.tokens[1:], strict=True)
        got = [entry[str(token)]["logprob"] for entry, token in pairs]
        gap = statistics.median(_distances(got, probe.logprobs))
        # In bfloat16 a small update hides in the rounding, but the server's answer must at least move with ours.
        before, had = self._proofs.get(server, (probe, []))
        stuck = got == had and statistics.median(_distances(before.logprobs, probe.logprobs)) > 1e-4
        if stuck or not gap <= probe.tolerance:
            how = "did not change" if stuck else f"differ from the trainer's by {gap:.2g}"
            raise UsageError(
                f"{server.name} does not hold the trainer's weights after a sync: its log-probs {how}. It must serve "
                "the same model in the same dtype. If that model's embeddings are tied, serve a copy in which they "
                "are not, since vLLM may keep the old output layer; servers that turngym starts get one"
            )
        self._proofs[server] = probe, got


class ServerSettings(Protocol):
    """A run's [vllm] section."""

    urls: list[str]
    devices: list[str]
    python: str | None
    args: str
    timeout: float


class VllmAgent(TokenAgent):
    """Plays on vLLM servers. Those that it starts end with `close`, or when it is dropped."""

    sampler: VllmSampler  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(self, chat: Chat, context: int, dtype: torch.dtype, settings: ServerSettings) -> None:
        super().__init__(chat, VllmSampler(context), context)
        self._settings, self._dtype = settings, str(dtype).removeprefix("torch.")
        self.exports: tempfile.TemporaryDirectory[str] | None = None
        """The folder that its servers read from, which lasts as long as it is held."""
        self.path = f"{self._dtype} on vLLM, " + (", ".join(settings.urls) or "started for this run")

    def start(self, model: object, logs: Path | None, *arguments: str) -> None:
        """Start servers on a hub name or a folder. The next sync waits for them."""
        settings, python = self._settings, str(Path(self._settings.python or sys.executable).expanduser())
        command = ["--model", str(model), "--dtype", self._dtype, "--max-model-len", str(self.max_context)]
        command += [*arguments, *with_variables(shlex.split(settings.args))]
        for number, devices in enumerate(settings.devices or [None]):
            log = logs and logs / f"vllm-{number}.log"
            self.sampler.servers.append(OwnServer(python, command, devices, log, settings.timeout))

    def close(self) -> None:
        while self.sampler.servers:
            self.sampler.servers.pop().close()
        if self.exports:
            self.exports.cleanup()
        self.exports = None


def _distances(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(first, second, strict=True)]
