"""How the weights that train reach the agent that plays: the model itself, a copy of it, or vLLM servers."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...agents import ModelAgent, TokenAgent, TokenSequence
from ...agents.loading import load_outline
from ...agents.model.hardware import pick_device, pick_dtype
from ...agents.model.opening import without_progress_bars
from ...agents.remote.vllm import Probe, VllmAgent
from ...agents.remote.vllm_server import Server
from ...envs import UsageError
from ..config.saved import is_adapter
from ..config.settings import RolloutConfig
from ..learner.copies import ModelCopier, rebuilt
from ..learner.scoring import Scorer
from ..run.folder import make_folder
from .collector import model_agent

Install = Callable[[], None]
Place = Callable[[], Path | None]
"""Gives the folder for vLLM's weights and logs, once one is needed."""

_PROBE = "A kettle sang on the stove while 27 crows, none of them invited, argued over the last slice of plum cake."
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""Of the median difference between a server's log-probs and ours."""
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class WeightSync[Player: TokenAgent]:
    """No sync at all, for a model that plays itself: it has the latest weights, and cannot play during an update."""

    def __init__(self, trained: ModelAgent, copier: ModelCopier, agent: Player) -> None:
        """`agent` plays with the weights of `trained`."""
        self.trained, self._copier, self.agent = trained, copier, agent

    def capture(self) -> Install:
        """Take the trained weights as they are now. The result gives them to `agent`, later and on any thread."""
        return lambda: None

    def close(self) -> None:
        pass


class CopySync(WeightSync[ModelAgent]):
    """A second model, in the compute precision. It shares the frozen weights unless those are sharded."""

    def capture(self) -> Install:
        trained = self.trained
        model, version = self._copier.copy(trained.dtype, trained.device, to_run=True), trained.version
        if self.agent is trained:
            options = trained.memory_fraction, not trained.fast, trained.pool_tokens
            self.agent = ModelAgent(model, trained.chat, trained.dtype, *options)

        def install() -> None:
            self.agent.model, self.agent.version, self.agent.logit_mask = model, version, trained.logit_mask

        return install


class VllmSync(WeightSync[VllmAgent]):
    """vLLM servers, which read each version from a folder under `place`. Only the rank that `leads` syncs them."""

    def __init__(
        self, trained: ModelAgent, copier: ModelCopier, config: RolloutConfig, place: Place, leads: bool = True
    ) -> None:
        if type(trained) is not ModelAgent or trained.chat.seq2seq:
            raise UsageError("backend vllm serves decoder-only transformers models; use backend builtin")
        context = _context(config, trained.max_context)
        super().__init__(trained, copier, VllmAgent(trained.chat, context, trained.dtype, config.vllm))
        self._settings, self._place, self._leads = config.vllm, place, leads
        self._adapter = getattr(trained.model, "active_peft_config", None)
        if self._adapter and not (self._adapter.base_model_name_or_path or config.vllm.urls):
            raise UsageError("vLLM loads the model under LoRA by itself, so `model` must be a hub name or a folder")

    def capture(self) -> Install:
        model, probe = self._copier.copy(self.trained.dtype, "cpu", wanted=self._leads), self._probe()
        version = self.trained.version

        def install() -> None:
            if model is not None:
                self._sync(model, probe) if self.agent.exports else self._begin(model, probe)
            self.agent.version, self.agent.logit_mask = version, self.trained.logit_mask

        return install

    def close(self) -> None:
        self.agent.close()

    @torch.no_grad()
    def _probe(self, model: Any = None) -> Probe:
        tokens = self.trained.chat.encode(_PROBE)[: min(48, (self.agent.max_context or 0) - 1)]
        sequence = TokenSequence(tokens, [0] + [1] * (len(tokens) - 1), [0.0] * len(tokens), [0] * len(tokens))
        logprobs = Scorer(self.trained)([sequence], model=model).logprobs.tolist()
        return Probe(tokens, logprobs, _TOLERANCES[self.trained.dtype])

    def _begin(self, model: Any, probe: Probe) -> None:
        settings, place = self._settings, self._place()
        if place:
            make_folder(place)
        # A run deletes what is left of `.partial` folders when it resumes.
        self.agent.exports = tempfile.TemporaryDirectory(".partial", "vllm-", place and place.resolve())
        self._exports = Path(self.agent.exports.name)
        if settings.urls:
            self._exports.chmod(0o755)  # The servers may be another user's.
            self.agent.sampler.servers = [Server(url, settings.timeout) for url in settings.urls]
            if _is_tied(model) and all(weight.requires_grad for weight in model.parameters()):
                self._prove_head_follows(model)
            return self._sync(model, probe)
        self.trained.tokenizer.save_pretrained(tokenizer := self._exports / "tokenizer")
        arguments = ["--tokenizer", str(tokenizer)]
        if self.trained.device.type == "cuda" and not settings.devices:
            arguments += ["--gpu-memory-utilization", "0.3"]
        if self._adapter:
            rank = next((rank for rank in _LORA_RANKS if rank >= self._adapter.r), self._adapter.r)
            arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
            self.agent.start(self._adapter.base_model_name_or_path, place, *arguments)
            return self._sync(model, probe)
        self.agent.start(self._export(model), place, *arguments)
        self.agent.sampler.sync(None, probe=probe)

    def _prove_head_follows(self, model: Any) -> None:
        """Sync an output layer that is plainly different. An update's change to it could hide in the rounding."""
        head = model.get_output_embeddings().weight.data.neg_()
        try:
            self._sync(model, self._probe(model))
        finally:
            head.neg_()

    def _sync(self, model: Any, probe: Probe) -> None:
        folder = self._export(model)
        self.agent.sampler.sync(folder, bool(self._adapter), probe)
        for older in set(folder.parent.glob("weights-*")) - {folder}:
            shutil.rmtree(older)

    def _export(self, model: Any) -> Path:
        self._exports.mkdir(exist_ok=True)
        folder, options = Path(tempfile.mkdtemp(prefix="weights-", dir=self._exports)), {}
        if self._adapter:
            options = {"save_embedding_layers": False}
        elif _is_tied(model):  # On a reload, vLLM may keep the old output layer of a model whose embeddings are tied.
            model = rebuilt(model, {})
            model.get_output_embeddings().weight = nn.Parameter(model.get_input_embeddings().weight.clone())
            model.config.tie_word_embeddings = False
        with without_progress_bars():
            model.save_pretrained(folder, **options)
        for path in folder, *folder.iterdir():
            path.chmod(0o755 if path.is_dir() else 0o644)
        return folder


def served_agent(config: RolloutConfig) -> TokenAgent:
    """For rollouts and evaluation. Servers that start on a named model need no copy of it here, and no sync."""
    if config.vllm.urls or not isinstance(config.model, str | Path) or is_adapter(config.model):
        loaded, place = model_agent(config), config.output_dir and config.output_dir.expanduser()
        sync = VllmSync(loaded, ModelCopier(loaded.model), config, lambda: place)
        sync.capture()()
        return sync.agent
    name, shape, chat = load_outline(config.model, config.tokenizer, config.chat_template, config.chat_template_kwargs)
    limit = getattr(shape.get_text_config(), "max_position_embeddings", None)
    agent = VllmAgent(chat, _context(config, limit), pick_dtype(config.dtype, pick_device(config.device)), config.vllm)
    agent.start(name, None, "--tokenizer", chat.tokenizer.name_or_path or name)
    agent.sampler.sync(None)
    return agent


def _context(config: RolloutConfig, limit: int | None) -> int:
    return min(config.interaction.max_prompt_length, limit or 2**31)


def _is_tied(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight
