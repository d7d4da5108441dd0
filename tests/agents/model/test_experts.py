"""Mixtures of experts against their stock classes, with and without adapters on the experts."""

import peft
import pytest
import tiny
import torch
import training
import transformers
from stock import assert_matches_stock, play, sampled, stock_copy, stock_logprobs
from torch.utils._python_dispatch import TorchDispatchMode

from turngym.agents import load_agent
from turngym.agents.model.adapters import with_lora
from turngym.agents.model.experts import experts_of
from turngym.envs import UsageError
from turngym.rl.learner.scoring import Scorer

BASE = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
BASE |= {"num_key_value_heads": 1, "num_experts_per_tok": 2, "initializer_range": 0.15}
ROUTED = {"num_experts": 5, "moe_intermediate_size": 96}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 2, "chunk_size": 16}
FAMILIES = {
    "qwen3_moe": ROUTED,
    "gpt_oss": {"num_local_experts": 5, "sliding_window": 6, "swiglu_limit": 1.0},
    "nemotron_h": MAMBA
    | {"layers_block_type": ["linear_attention", "moe", "full_attention"], "num_hidden_layers": 3}
    | {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 24},
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 32},
    "lfm2_moe": ROUTED | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
}
each_family = pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (at > 1)) for at, name in enumerate(FAMILIES)]
)


def mixture(family, tokenizer=None):
    tokenizer = tokenizer or tiny.tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = BASE | FAMILIES[family] | ids | {"bos_token_id": None, "pad_token_id": None}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config))
    for name, weight in model.named_parameters():
        if name.endswith("proj_bias"):
            weight.data.normal_(0, 0.3)
    return model


def agent_of(family, dtype="float32", targets=()):
    agent = load_agent(mixture(family), tiny.tokenizer(), dtype=dtype)
    assert agent.fast, agent.path
    if targets:
        agent.model = with_lora(agent.model, 3, 6, targets, "lora")
        for name, weight in agent.model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(0, 0.05)
    return agent


@each_family
@pytest.mark.parametrize("targets", [[], ["all-linear", "experts"]])
@pytest.mark.parametrize("kernels", ["1", "0"])
def test_logprobs_and_gradients_match(family, targets, kernels, monkeypatch):
    monkeypatch.setenv("TURNGYM_KERNELS", kernels)
    agent = agent_of(family, targets=targets)
    assert ("kernels" in agent.path) == (kernels == "1")
    assert experts_of(agent.network().model)
    assert_matches_stock(agent, play(agent, groups=1))


@pytest.mark.parametrize("plain", [False, True])
def test_a_users_own_adapters_on_experts_and_routers_load_train_and_switch_off(plain):
    targets = ["experts.down_proj", "mlp.gate.weight", "o_proj.weight"]
    adapters = peft.LoraConfig(target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(mixture("qwen3_moe"), adapters)
    agent = load_agent(model, tiny.tokenizer(), dtype="float32", plain=plain)
    assert agent.fast != plain
    assert_matches_stock(agent, play(agent, groups=1))
    with model.disable_adapter():
        (sequence,) = play(agent, groups=1, group_size=1)[0].sequences
        torch.testing.assert_close(sampled([sequence]), stock_logprobs(model, sequence), atol=1e-4, rtol=0)


def test_adapters_on_experts_that_are_stored_in_bfloat16_load_on_the_fast_path():
    adapters = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    agent = load_agent(
        peft.get_peft_model(mixture("qwen3_moe").bfloat16(), adapters), tiny.tokenizer(), dtype="bfloat16"
    )
    assert agent.fast and "kernels" in agent.path, agent.path


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.slow)])
@pytest.mark.parametrize("targets", [[], ["experts"]])
def test_bfloat16_stays_close_and_gives_float32_gradients(family, targets):
    agent = agent_of(family, "bfloat16", targets)
    sequences, model = [s for episode in play(agent, groups=1) for s in episode.sequences], stock_copy(agent)
    scored, expected = Scorer(agent)(sequences).logprobs, torch.cat([stock_logprobs(model, s) for s in sequences])
    # The median, since rounding sends a few tokens to another expert.
    assert max((each - expected).abs().median() for each in (scored, sampled(sequences))) < 0.05
    scored.sum().backward()
    assert {weight.grad.dtype for weight in agent.model.parameters() if weight.requires_grad} == {torch.float32}


@each_family
def test_adapters_on_experts_are_saved_so_that_peft_opens_them_on_the_stock_class(family, tmp_path):
    tokenizer, ids, base = training.tokenizer(), torch.arange(8)[None], tmp_path / "base"
    for each in mixture(family, tokenizer), tokenizer:
        each.save_pretrained(base)
    lora = {"r": 2, "target_modules": ["all-linear", "experts"]}
    trainer = training.trainer(tmp_path / "run", model=base, lora=lora, env_args={"choices": True}, steps=1)
    assert all(line["logprob_gap"] < 1e-5 for line in trainer.learn())
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    trained = [weight for name, weight in opened.named_parameters() if ".experts." in name and "lora_B" in name]
    assert len(trained) >= 2 and all(weight.any() for weight in trained)
    for model in opened, load_agent(tmp_path / "run/model").model:
        torch.testing.assert_close(model.eval()(ids).logits, stock_copy(trainer.agent)(ids).logits)


@pytest.mark.parametrize(
    ("family", "targets", "adapted"),
    [
        ("qwen3_moe", ["all-linear"], {"q_proj", "k_proj", "v_proj", "o_proj"}),
        ("qwen3_moe", ["q_proj", "experts.down_proj"], {"q_proj", "experts"}),
        ("qwen2_moe", ["down_proj"], {"down_proj", "experts"}),
        ("nemotron_h", ["all-linear"], {"q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "up_proj", "down_proj"}),
    ],
)
def test_targets_name_layers_or_experts(family, targets, adapted):
    model = with_lora(mixture(family), 2, 4, targets, "lora")
    assert {name.split(".")[-2] for name, _ in model.named_modules() if name.endswith("lora_A")} == adapted


def test_a_target_that_the_stacked_experts_lack_says_how_to_name_them():
    with pytest.raises(UsageError, match=r"no layer named 'gate_proj'.*'experts'"):
        with_lora(mixture("qwen3_moe"), 2, 4, ["gate_proj"], "lora")


def test_an_update_with_adapters_makes_no_tensor_the_size_of_a_stack():
    agent, shapes = agent_of("qwen3_moe", targets=["experts"]), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            out = operator(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and not operator.is_view:
                shapes.add(tuple(sorted(out.shape)))
            return out

    sequences = play(agent, groups=1)[0].sequences
    with Watch():
        Scorer(agent)(sequences).logprobs.sum().backward()
    assert shapes and not shapes & {(5, 64, 192), (5, 64, 96)}
