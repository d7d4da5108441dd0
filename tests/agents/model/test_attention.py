"""Each kind of attention against its stock class, over episodes that outgrow its window, chunk or indexer's budget."""

import peft
import pytest
import tiny
import torch
import transformers
from stock import assert_matches_stock, play
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from turngym.agents import load_agent

TEXT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
WINDOWS = TEXT | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = TEXT | {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# With few heads, many groups score exactly 0, and which of those the stock class keeps depends on its batch's length.
INDEXED = TEXT | {"indexer_n_heads": 32, "indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4}
INDEXED |= {"layer_types": ["linear_attention", "indexed_attention"], "hc_count": 2, "hc_lowrank": 8}
INDEXED |= {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "num_experts": 4}
NGRAMS |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}

CONFIGS = {
    "gpt_oss": WINDOWS | EXPERTS,
    "granite_swa": WINDOWS,
    "phimoe": TEXT | EXPERTS | {"sliding_window": 20},
    "gemma3": WINDOWS,
    "gemma4": WINDOWS
    | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 300}
    | {"use_bidirectional_attention": "vision", "pad_token_id": 0, "initializer_range": 0.1},
    "llama4": TEXT | EXPERTS
    | {"attention_chunk_size": 20, "no_rope_layers": [1, 0], "floor_scale": 16, "attn_scale": 0.5}
    | {"intermediate_size_mlp": 32},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 16, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "kimi_linear": LATENT
    | {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 16, "linear_num_heads": 2}
    | {"num_experts": 4, "num_local_experts": 4, "v_head_dim": 48},
    "qwen4_text": INDEXED | {"indexer_budget": 15, "indexer_compress_ratio": 3},
    "qwen4_moe": INDEXED | NGRAMS,
}  # fmt: skip
TOWERS = {
    "gemma3": VISION,
    "gemma4": VISION,
    "llama4": VISION | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    "qwen4_moe": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


def families(*quick):
    return pytest.mark.parametrize(
        "family", [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in CONFIGS]
    )


def model(family, **changes):
    tokenizer = tiny.tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "pad_token_id": None}
    config, auto = ids | {"eos_token_id": tokenizer.eos_token_id} | CONFIGS[family] | changes, AutoModelForCausalLM
    if family in TOWERS:
        config, auto = {"text_config": config, "vision_config": TOWERS[family]}, AutoModelForImageTextToText
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        made = auto.from_config(AutoConfig.for_model(family, **config), dtype=torch.float32)
        for name, weight in made.named_parameters():
            if name.endswith("sinks"):
                weight.normal_(2, 2)
            elif "conv1d" in name or "ngram_embedding" in name:
                weight.normal_(0, 0.5)
    return made


def agent_of(model, **options):
    return load_agent(model, tiny.tokenizer(), **{"dtype": "float32", "pool_tokens": 200} | options)


@families("gpt_oss", "llama4", "qwen4_moe")
@pytest.mark.parametrize("kernels", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_logprobs_and_gradients_match_with_a_pool_that_must_evict(family, kernels, monkeypatch):
    monkeypatch.setenv("TURNGYM_KERNELS", kernels)
    agent = agent_of(model(family), device="cpu")
    assert agent.fast and ("Numba" in agent.path) == (kernels == "1"), agent.path
    episodes = play(agent)
    assert sum(len(episode.sequences[-1].tokens) for episode in episodes) > 2 * 200
    assert_matches_stock(agent, episodes)


@families()
def test_they_match_with_choices_and_lora_over_the_token_budget(family):
    agent = agent_of(model(family))
    names = [
        name
        for name, part in agent.model.named_modules()
        if "self_attn." in name and "vision" not in name and type(part) is torch.nn.Linear
    ]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        agent.model = peft.get_peft_model(
            agent.model, peft.LoraConfig(r=2, lora_alpha=1, target_modules=names, init_lora_weights=False)
        )
    episodes = play(agent, groups=2, info={"choices": ["go left", "go right", "stay"]})
    assert_matches_stock(agent, episodes, token_budget=64)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "qwen4_moe"])
def test_they_match_on_contexts_of_many_tiles_and_passes(family):
    agent = agent_of(model(family), pool_tokens=5000)
    assert_matches_stock(agent, play(agent, groups=1, group_size=2, observation="a longer text " * 80))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "qwen4_moe"])
def test_they_match_through_the_triton_kernels(family):
    kernels = pytest.importorskip("turngym.agents.kernels.cuda.kernels")
    agent = agent_of(model(family))
    agent.kernels = kernels.CudaKernels(agent.network())
    assert_matches_stock(agent, play(agent, groups=1, group_size=2, turns=2))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granite_swa", "llama4"])
def test_compiled_layers_keep_sinks_chunks_and_temperatures(family):
    compiling = pytest.importorskip("turngym.agents.kernels.cuda.compiling")
    kernels = pytest.importorskip("turngym.agents.kernels.cuda.kernels")
    torch.compiler.reset()
    counters.clear()
    agent = agent_of(model(family, **{"moe_layers": []} if family == "llama4" else {}))
    agent.kernels, agent.version = kernels.CudaKernels(agent.network()), 1
    agent.kernels.compiler = compiling.LayerCompiler("aot_eager")
    assert_matches_stock(agent, play(agent, groups=1, group_size=2, turns=1))
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]


def test_a_window_that_the_model_ignores_is_not_applied():
    agent = tiny.agent("granite", config={"sliding_window": 20, "initializer_range": 0.2})
    assert "masks are not the windows" in agent.path
    assert_matches_stock(agent, play(agent, groups=1))


def test_an_indexer_of_another_kind_keeps_a_model_on_the_plain_path():
    class Indexer(transformers.models.qwen4.modeling_qwen4.Qwen4TextQSAIndexer):
        pass

    stock = model("qwen4_text")
    stock.model.layers[1].self_attn.indexer.__class__ = Indexer
    assert "it has indexed_attention layers" in agent_of(stock).path
