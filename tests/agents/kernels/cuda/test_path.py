"""Whole rollouts and updates through the kernels, against the portable code."""

import gc
import itertools
import weakref

import families
import pytest
import tiny
import torch
from games import Chatter
from peft import LoraConfig, get_peft_model
from torch._dynamo.eval_frame import _debug_get_cache_entry_list
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

from turngym.agents import load_agent
from turngym.agents.kernels.cuda import compiling, head
from turngym.agents.kernels.cuda.compiling import LayerCompiler
from turngym.agents.kernels.cuda.kernels import CudaKernels
from turngym.agents.kernels.cuda.runner import GraphRecorder, KernelRunner
from turngym.agents.kernels.portable import PortableKernels
from turngym.agents.model.attention import Segment, UnsupportedError
from turngym.agents.sampling.cache import PrefixCache
from turngym.agents.sampling.runner import PoolRunner
from turngym.interactions import InteractionConfig, InteractionManager
from turngym.rl.learner.scoring import Scorer

SMALL = {"initializer_range": 0.2}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def tracer(device):
    """Like a CUDA graph, a trace keeps the tensors and numbers of the pass that it saw, and runs none of its Python."""
    return lambda compute: make_fx(lambda: compute())()


def agent_with_kernels(family, device, config=SMALL, **options):
    tokenizer = tiny.tokenizer(words="abcdefgh")
    agent = tiny.agent(family, tokenizer, config, device=device, **({"pool_tokens": 1000} | options))
    agent.kernels = CudaKernels(agent.network())
    return agent


def play(agent, **env_args):
    manager = InteractionManager(agent, InteractionConfig(max_response_length=3, temperature=0.7, max_turns=2))
    episodes = manager.rollout(Chatter, groups=2, group_size=2, seed=0, env_args=env_args)
    assert not any(episode.failed for episode in episodes)
    return [sequence for episode in episodes for sequence in episode.sequences]


def learn(agent, sequences, **budgets):
    agent.model.zero_grad()
    scores = Scorer(agent, **budgets)(sequences, 0.7, entropy=True)
    (scores.logprobs * torch.arange(len(scores.logprobs), device=agent.device).cos() + scores.entropy).mean().backward()
    return scores.logprobs, scores.entropy, *(weight.grad for weight in agent.model.parameters())


def assert_matches_portable(agent, tolerance=1e-4, **budgets):
    sequences = play(agent)
    ours, kernels, agent.kernels = learn(agent, sequences, **budgets), agent.kernels, PortableKernels(agent.device)
    expected, agent.kernels = learn(agent, sequences), kernels
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)
    sampled = torch.tensor([p for s in sequences for p, mask in zip(s.logprobs, s.mask, strict=True) if mask])
    torch.testing.assert_close(sampled, expected[0].cpu(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "family",
    ["gemma2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "qwen3", "granite", "mixtral"))],
)
def test_sampling_and_learning_match_the_portable_code(family, device):
    assert_matches_portable(agent_with_kernels(family, device, pool_tokens=60), token_budget=8, logit_budget=100)


@pytest.mark.parametrize("pool_tokens", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_planning_a_pass_before_the_last_one_s_tokens_arrive_changes_no_episode(pool_tokens, device, monkeypatch):
    class Mixed(Chatter):
        """One group picks from choices in its second turn, and the other writes freely."""

        def reset(self, *, seed=None, options=None):
            self.picks = seed == seeds.setdefault("first", seed)
            return super().reset(seed=seed, options=options)

        def step(self, action):
            return *super().step(action)[:4], {"choices": ["a b", "a c", "d"]} if self.picks else {}

    def tokens():
        manager = InteractionManager(agent, InteractionConfig(max_response_length=6, max_turns=2))
        episodes = manager.rollout(Mixed, groups=2, group_size=3, seed=0)
        return [[each.tokens for each in episode.sequences] for episode in episodes]

    agent, seeds, named = agent_with_kernels("llama", device, pool_tokens=pool_tokens), {}, []
    name_last = PrefixCache.name_last
    monkeypatch.setattr(PrefixCache, "name_last", lambda *given: named.append(given) or name_last(*given))
    ahead, agent.kernels = tokens(), PortableKernels(device)
    assert ahead == tokens() and len(named) > 10


def test_a_replayed_pass_follows_its_inputs_even_after_the_buffer_and_the_pool_have_grown(device):
    agent, recorded = agent_with_kernels("gpt2", device), []

    def recorder(device):
        record = GraphRecorder(device) if device.type == "cuda" else tracer(device)
        return lambda compute: recorded.append(None) or record(compute)

    with torch.inference_mode():
        network, slots = agent.network(frozen=True), torch.arange(100).numpy()
        ours, portable = KernelRunner(network, 100, recorder, 16), PoolRunner(network, 100)
        for start, end in itertools.pairwise([0, 2, 3, 6, 13, 14, 15, 17, 18, 20, 21]):
            tokens = [token % 11 for token in range(start, end)]
            batch = (
                [*tokens, 3],
                [Segment(slots[1 : end + 1], end - start), Segment(slots[:1], 1)],
                [0, len(tokens), 0],
            )
            torch.testing.assert_close(ours.forward(*batch), portable.forward(*batch), atol=1e-4, rtol=1e-4)
    assert len(recorded) >= 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_a_pass_never_reads_a_number_back_or_uploads_one(family, device, recordable_operators):
    assert torch.ops.aten.embedding.default in recordable_operators(tiny.agent(family, device=device))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3-Next", "Nemotron-H"])
def test_a_recurrent_hybrid_matches_the_portable_code(name, device):
    tokenizer = tiny.tokenizer(words="abcdefgh")
    agent = load_agent(families.model(name, tokenizer), tokenizer, dtype="float32", device=device, pool_tokens=1000)
    agent.kernels = CudaKernels(agent.network())
    assert_matches_portable(agent)


def test_a_kernel_that_gives_another_result_is_refused(device, monkeypatch):
    right = head.scores
    monkeypatch.setattr(head, "scores", lambda *inputs: right(*inputs) * 1.01)
    with pytest.raises(UnsupportedError, match="head kernel does not match"):
        agent_with_kernels("llama", device)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "lora"), [("inductor", False), ("aot_eager", True)])
def test_compiled_layers_match_and_share_their_graphs(backend, lora, device):
    torch.compiler.reset()
    counters.clear()
    agent = agent_with_kernels("llama", device, SMALL | {"num_hidden_layers": 3, "head_dim": 48})
    if lora:
        agent.model = get_peft_model(agent.model, LoraConfig(r=5, target_modules=["v_proj"], init_lora_weights=False))
    counter = CompileCounterWithBackend(backend)
    agent.kernels.compiler = LayerCompiler(counter)
    play(agent)
    assert not counter.graphs  # a single rollout would not win the time back
    agent.version = 1
    assert_matches_portable(agent, token_budget=8)
    learn(agent, play(agent, observation="a b c d e f g h " * 2))
    # Sampling, learning, a first layer whose input needs no gradient, and sizes that were equal by chance.
    assert 2 <= len(_debug_get_cache_entry_list(compiling._forward)) <= 4
    assert not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*uncompiled")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), pytest.param("bfloat16", 0.05, marks=needs_gpu)])
def test_layers_compile_with_the_settings_of_a_real_run(dtype, tolerance, device):
    torch.compiler.reset()
    agent = agent_with_kernels("qwen2", device, {"num_hidden_layers": 1}, dtype=dtype)
    agent.kernels.compiler, agent.version = LayerCompiler(), 1
    assert_matches_portable(agent, tolerance)


@pytest.mark.slow
def test_a_compiler_that_fails_costs_only_speed(device):
    def broken(graph, inputs):
        raise RuntimeError("no C compiler")

    agent = agent_with_kernels("llama", device, SMALL | {"num_hidden_layers": 1})
    agent.kernels.compiler, agent.version = LayerCompiler(broken), 1
    with pytest.warns(UserWarning, match="uncompiled"):
        assert_matches_portable(agent)


def test_a_runner_frees_its_pool_and_weights_without_the_collector(device):
    agent = agent_with_kernels("llama", device)
    agent.kernels.compiler, agent.version = LayerCompiler("eager"), 1
    runner = agent.kernels.runner(agent.network(frozen=True), 10)
    held = weakref.ref(runner.pool[0][0]), weakref.ref(runner.network.model.model.layers[0].mlp)
    gc.disable()
    try:
        del runner
        assert [reference() for reference in held] == [None, None]
    finally:
        gc.enable()


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_a_gpu_gets_kernels_and_graphs_unasked_and_its_memory_back(dtype, tolerance):
    agent = tiny.agent("llama", dtype=dtype, device="cuda")
    assert agent.kernels.recorder is GraphRecorder
    for _ in range(2):  # the second rollout must not replay the weights of the first
        assert_matches_portable(agent, tolerance)
        torch.optim.SGD(agent.model.parameters(), 0.5).step()
    assert torch.cuda.memory_allocated() < 1 << 30
