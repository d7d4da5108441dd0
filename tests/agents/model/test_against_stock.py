"""Sampler and scorer against stock transformers, run one sequence at a time."""

import peft
import pytest
import tiny
import torch
from stock import assert_matches_stock, play, sampled, stock_copy, stock_logprobs

from turngym.agents import TokenSequence, load_agent
from turngym.envs import UsageError
from turngym.interactions import InteractionManager
from turngym.rl.learner.scoring import Scorer, score

FAST = ["phimoe", "gpt_oss", "gpt2", "llama", "qwen3", "gemma2", "mistral", "mixtral", "granite", "cohere"]
PLAIN = ["mamba", "t5"]
SHARP = {"initializer_range": 0.2}  # at the default, attention is so even that a wrong mask would pass
WIDE = {"hidden_size": 128, "intermediate_size": 160, "head_dim": 64, "vocab_size": 288}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}


@pytest.mark.parametrize("family", [*FAST, *PLAIN])
def test_logprobs_and_gradients_match_with_a_pool_that_must_evict(family):
    agent = tiny.agent(family, config=SHARP, pool_tokens=200)
    assert agent.fast == (family in FAST), agent.path
    episodes = play(agent)
    assert sum(len(episode.sequences[-1].tokens) for episode in episodes) > 2 * 200
    assert_matches_stock(agent, episodes)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral", "smollm3"])
def test_they_match_where_whole_layers_are_cpu_kernels(family):
    agent = tiny.agent(family, config=SHARP | WIDE, device="cpu", pool_tokens=200)
    assert "Numba" in agent.path and agent.network().narrows
    for name, weight in agent.model.named_parameters():
        if "norm" in name or "bias" in name:
            weight.data += torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 4
    assert_matches_stock(agent, play(agent))


def test_cpu_kernels_in_bfloat16_train_adapters_past_the_token_budget():
    agent = tiny.agent("qwen2", config=WIDE, device="cpu", dtype="bfloat16")
    adapters = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    agent.model = peft.get_peft_model(agent.model, adapters)
    agent.model.base_model.model.model.layers[1].requires_grad_()
    sequences, model = [s for episode in play(agent) for s in episode.sequences], stock_copy(agent)
    expected = torch.cat([stock_logprobs(model, sequence) for sequence in sequences])
    scored = Scorer(agent, token_budget=16)(sequences).logprobs
    assert max((each - expected).abs().max() for each in (scored, sampled(sequences))) < 0.03
    (scored.sum() + expected.sum()).backward()
    for ours, stock in zip(agent.model.parameters(), model.parameters(), strict=True):
        assert (ours.grad - stock.grad).norm() < 0.05 * stock.grad.norm() if stock.requires_grad else ours.grad is None


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "r": 40}, {"use_dora": True}, {"lora_bias": True}])
def test_they_match_with_adapters_on_some_of_the_joined_projections(options):
    agent = tiny.agent("qwen2", config=WIDE | {"initializer_range": 0.1})
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False, **options)
    agent.model = peft.get_peft_model(agent.model, adapters)
    assert_matches_stock(agent, play(agent, groups=1))
    with agent.model.disable_adapter():
        (sequence,) = play(agent, groups=1, group_size=1)[0].sequences
        torch.testing.assert_close(sampled([sequence]), stock_logprobs(agent.model, sequence), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "config"), [("granite", {}), ("olmo", {"clip_qkv": 0.5})])
@pytest.mark.parametrize("targets", [[], ["o_proj", "k_proj"]])
def test_stock_layers_may_change_joined_products_in_place(family, config, targets):
    agent = tiny.agent(family, config=WIDE | config)
    if targets:
        agent.model = peft.get_peft_model(agent.model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    assert_matches_stock(agent, play(agent, groups=1))


def test_trainable_tokens_play_in_bfloat16():
    agent = tiny.agent("llama", config=WIDE, dtype="bfloat16")
    adapters = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 2])
    agent.model = peft.get_peft_model(agent.model, adapters)
    (sequence,) = play(agent, groups=1, group_size=1)[0].sequences
    torch.testing.assert_close(sampled([sequence]), stock_logprobs(agent.model, sequence), atol=0.03, rtol=0)


def test_a_second_derivative_is_refused_and_not_wrong():
    agent = tiny.agent("llama", config=WIDE, device="cpu")
    logprobs = Scorer(agent)(play(agent, groups=1)[0].sequences).logprobs
    with pytest.raises(RuntimeError, match="plain=True"):
        torch.autograd.grad(logprobs.sum(), agent.model.model.norm.weight, create_graph=True)


def test_weights_in_a_format_of_their_own_are_refused():
    class Packed(torch.nn.Parameter):
        pass

    model = tiny.model()
    model.lm_head.weight = Packed(model.lm_head.weight.data)
    with pytest.raises(UsageError, match="quantised"):
        load_agent(model, tiny.tokenizer())


def test_a_hook_inside_a_layer_still_runs():
    agent = tiny.agent("llama", config=SHARP | WIDE)
    agent.model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out / 2)
    assert_matches_stock(agent, play(agent))


@pytest.mark.parametrize("plain", [False, True])
def test_they_match_at_any_temperature_with_choices_and_with_dropout_in_the_config(plain):
    agent = tiny.agent("gpt2", config=SHARP | {"resid_pdrop": 0.5, "attn_pdrop": 0.5}, plain=plain)
    assert agent.model.training
    episodes = play(agent, 0.6, info={"choices": ["go", "go left", "get", "stay"]}) + play(agent, 0.6)
    assert_matches_stock(agent, episodes, 0.6)


@pytest.mark.parametrize("plain", [False, True])
def test_they_match_over_the_token_and_logit_budgets(plain):
    agent = tiny.agent("llama", config=SHARP, plain=plain)
    assert_matches_stock(agent, play(agent), token_budget=16, logit_budget=1000)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_they_match_on_contexts_of_many_tiles_and_passes(family):
    agent = tiny.agent(family, config=SHARP)
    assert_matches_stock(agent, play(agent, groups=2, group_size=2, observation="long " * 250))


def test_longrope_rows_are_sampled_and_scored_on_their_own_side_of_the_switch():
    config = SHARP | {
        "original_max_position_embeddings": 75,
        "max_position_embeddings": 600,
        "rope_parameters": LONGROPE,
    }
    agent = tiny.agent("phi3", config=config)
    assert "LongRoPE" in agent.path
    sequences, model = [s for episode in play(agent) for s in episode.sequences], stock_copy(agent)
    expected = [
        model(torch.tensor([s.tokens[:at]])).logits[0, -1].log_softmax(0)[s.tokens[at]]
        for s in sequences
        for at, mask in enumerate(s.mask)
        if mask
    ]
    torch.testing.assert_close(sampled(sequences), torch.stack(expected), atol=1e-4, rtol=0)
    torch.testing.assert_close(Scorer(agent)(sequences).logprobs, torch.stack(expected), atol=1e-4, rtol=0)


def test_a_model_that_mixes_tokens_outside_attention_is_caught_by_the_probe():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: out + inputs[0].cumsum(1))
    agent = load_agent(model, tiny.tokenizer(), dtype="float32")
    assert "does not match" in agent.path
    assert_matches_stock(agent, play(agent))


def test_a_row_scores_the_same_alone_padded_and_packed():
    agent = tiny.agent("gpt2", config=SHARP)
    data = InteractionManager(agent).collate(play(agent) + play(agent, 0.5, turns=1))
    packed, batch = score(agent, data), data.batch
    alone = torch.cat([score(agent, data[[row]]) for row in range(len(data))])
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "position_ids")}
    temperature = torch.tensor([episode.temperature for episode in data.no_tensor_batch["episodes"]])[:, None, None]
    every = (stock_copy(agent)(**inputs).logits[:, :-1] / temperature).log_softmax(2)
    padded = every.gather(2, batch["input_ids"][:, 1:, None])[..., 0] * batch["info_mask"][:, 1:]
    for other in (alone[:, 1:], padded, batch["rollout_logprobs"][:, 1:]):
        torch.testing.assert_close(packed[:, 1:], other, atol=1e-4, rtol=0)


def test_bfloat16_stays_close_and_gives_float32_gradients():
    agent = tiny.agent("llama", config={"hidden_size": 128, "intermediate_size": 256}, dtype="bfloat16")
    sequences = [s for episode in play(agent) for s in episode.sequences]
    scored = Scorer(agent)(sequences).logprobs
    expected = torch.cat([stock_logprobs(stock_copy(agent), sequence) for sequence in sequences])
    assert 0 < (scored - expected).abs().max() < 0.02
    assert (sampled(sequences) - expected).abs().max() < 0.02
    scored.sum().backward()
    assert {weight.grad.dtype for weight in agent.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("lora", [False, True])
def test_each_rollout_samples_from_the_current_weights(lora):
    agent = tiny.agent("llama", config={"hidden_size": 128, "intermediate_size": 256})
    if lora:
        from peft import LoraConfig, get_peft_model

        agent.model = get_peft_model(agent.model, LoraConfig(target_modules="all-linear"))
    with agent:  # as while an earlier `iter_rollout` is still open
        before = play(agent)
        for weight in agent.model.parameters():
            if weight.requires_grad:
                weight.data += torch.randn_like(weight) * 0.1
        after = play(agent)
    assert before[0].sequences[0].logprobs != after[0].sequences[0].logprobs
    assert_matches_stock(agent, after)


def test_a_live_model_stays_as_it_was():
    model, tokenizer, ids = tiny.model("gpt2").eval(), tiny.tokenizer(), torch.tensor([[5, 6, 7]])
    before = model(ids).logits, model.config._attn_implementation, model.generate(ids, max_new_tokens=4)
    agent = load_agent(model, tokenizer, dtype="bfloat16")
    score(agent, InteractionManager(agent).collate(play(agent)))
    assert torch.equal(model(ids).logits, before[0])
    assert model.config._attn_implementation == before[1]
    assert torch.equal(model.generate(ids, max_new_tokens=4), before[2])


def test_a_prompt_longer_than_the_token_budget_is_still_shared():
    sequences = [TokenSequence([5] * 300 + [last, 7], [0] * 300 + [1, 1]) for last in range(16)]
    assert len(Scorer(tiny.agent(), token_budget=256).split([[sequence] for sequence in sequences])) == 1


def test_attention_scores_too_large_for_bfloat16_are_kept_in_float32():
    model = tiny.model("gpt2", **SHARP)
    attention = model.transformer.h[0].attn.c_attn
    # The first query and key dimension of each head is constant, and adds the same large amount to every score.
    attention.weight.data[:, 0:64:8], attention.bias.data[0:64:8] = 0, 64
    agent = load_agent(model, tiny.tokenizer(), dtype="bfloat16")
    sequences = [s for episode in play(agent) for s in episode.sequences]
    expected = torch.cat([stock_logprobs(stock_copy(agent), sequence) for sequence in sequences])
    assert (sampled(sequences) - expected).abs().mean() < 0.03
    assert (Scorer(agent)(sequences).logprobs - expected).abs().mean() < 0.03


def test_the_probe_runs_in_full_precision_and_leaves_a_programs_setting_as_it_was():
    model, seen, products = tiny.model(), set(), torch.backends.cuda.matmul
    model.model.norm.register_forward_hook(lambda *_: seen.add(products.fp32_precision))
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        assert load_agent(model, tiny.tokenizer()).fast
        assert (seen, products.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        products.fp32_precision = before
