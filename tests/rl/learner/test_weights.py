import peft
import pytest
import tiny
import torch
import training
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from turngym.agents import load_agent
from turngym.envs import UsageError
from turngym.rl import Batch, TrainConfig, Trainer
from turngym.rl.learner import heads
from turngym.rl.learner.frozen_blocks import blocks_of
from turngym.rl.learner.scoring import Scorer

PLAY = {"env_args": {"choices": True}, "optimizer": {"lr": 0.01}}


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_lora_trains_only_adapters_and_its_model_opens_in_peft(tmp_path, family):
    base = tiny.folder(tmp_path / "base", family, training.tokenizer())
    trainer = training.trainer(tmp_path / "run", model=base, lora={"r": 2}, **PLAY)
    assert all(line["logprob_gap"] < 1e-5 for line in trainer.learn())
    opened, ids = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model"), torch.arange(8)[None]
    untrained = AutoModelForCausalLM.from_pretrained(base)(ids).logits
    torch.testing.assert_close(opened(ids).logits, trainer.agent.model.eval()(ids).logits)
    assert not torch.allclose(opened(ids).logits, untrained, atol=1e-3)
    with trainer.agent.model.disable_adapter():
        assert torch.equal(trainer.agent.model(ids).logits, untrained)


def test_frozen_weights_have_no_float32_copy_and_saved_adapters_train_on(tmp_path):
    base = tiny.folder(tmp_path / "base", "llama", training.tokenizer())
    for name, settings in ("first", {"model": base, "lora": {"r": 2}}), ("second", {"model": tmp_path / "first/model"}):
        trainer = training.trainer(tmp_path / name, dtype="bfloat16", **settings, **PLAY)
        kinds = {("lora_" in key, p.requires_grad, p.dtype) for key, p in trainer.agent.model.named_parameters()}
        assert kinds == {(True, True, torch.float32), (False, False, torch.bfloat16)}
        assert trainer.learn()[-1]["grad_norm"] > 0
    assert TrainConfig(model=tmp_path / "first/model").optimizer.lr == 1e-5
    with pytest.raises(UsageError, match="their rank is 2"):
        training.trainer(tmp_path / "third", model=tmp_path / "first/model", lora={"r": 4})


def test_adapters_on_a_relative_folder_open_from_anywhere_and_only_if_they_are_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training.trainer("run", model=tiny.folder("base", tokenizer=training.tokenizer()), lora={"r": 2}, steps=1).learn()
    monkeypatch.chdir("run")
    assert load_agent("model").model.active_peft_config.r == 2
    file = "model/adapter_model.safetensors"
    save_file(dict([*load_file(file).items()][1:]), file)
    with pytest.raises(UsageError, match="missing adapter keys"):
        load_agent("model")


def test_a_folder_that_lacks_weights_is_refused_and_not_filled_with_random_ones(tmp_path):
    tiny.model().model.save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=r"lacks 1 of a LlamaForCausalLM's weights, such as lm_head\.weight"):
        load_agent(tmp_path, tiny.tokenizer())


def test_an_adapter_that_would_be_left_out_is_refused():
    prompted = peft.get_peft_model(tiny.model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(UsageError, match="add to the prompt"):
        load_agent(prompted, tiny.tokenizer())


def test_a_live_model_that_could_not_be_saved_is_refused_at_the_start(tmp_path):
    model = tiny.model("llama", training.tokenizer())
    model.generation_config.temperature = 0.5
    with pytest.raises(UsageError, match=r"(?s)could not be saved.*temperature"):
        training.trainer(tmp_path, model=model)
    adapted = training.trainer(tmp_path, model=model, lora={"r": 2}).agent.model
    with pytest.raises(UsageError, match="earlier Trainer"):
        training.trainer(tmp_path, model=model, lora={"r": 2})
    assert training.trainer(tmp_path, model=adapted, lora={"r": 2}, steps=1, **PLAY).learn()[0]["grad_norm"] > 0


def test_small_updates_above_a_frozen_bfloat16_trunk_are_not_lost_when_the_model_is_opened(tmp_path):
    model = tiny.model("llama", training.tokenizer()).bfloat16()
    training.trainer(tmp_path, model=model, dtype="bfloat16", algorithm={"num_layers_unfrozen": 1}, steps=1).learn()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").model.norm.weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("settings", "copied"),
    [
        ({"lora": {"r": 2}, "algorithm": {"kl_coef": 0.1}}, ()),
        ({"algorithm": {"name": "ppo", "num_layers_unfrozen": 1}}, ("model.layers.1.", "model.norm", "lm_head")),
        ({"algorithm": {"kl_coef": 0.1}}, ("",)),
    ],
    ids=["lora", "trunk", "whole"],
)
def test_the_reference_stays_the_first_model_and_copies_only_what_trains(tmp_path, settings, copied):
    trainer = training.trainer(tmp_path, **settings, **PLAY)
    trainer.learn()
    learner, first = trainer.learner, tiny.model("llama", training.tokenizer())
    own = {id(weight) for weight in trainer.agent.model.parameters()}
    for name, weight in learner.weights.reference.named_parameters():
        assert (id(weight) not in own) == name.startswith(copied)
    batch = Batch.of(trainer.preview(3))
    expected = learner.predict(batch, model=first).logprobs
    torch.testing.assert_close(learner.predict(batch, model=learner.weights.reference).logprobs, expected)
    assert not torch.allclose(learner.predict(batch).logprobs, expected, atol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_a_frozen_trunk_runs_once_a_step_and_gives_the_update_that_it_would_if_it_ran_each_time(tmp_path, family):
    def learned(name, scorer=None):
        model, rows = tiny.model(family, training.tokenizer(), num_hidden_layers=3), []
        blocks_of(model)[0].mlp.register_forward_hook(
            lambda module, inputs, output: rows.append(output[..., 0].numel())
        )
        algorithm = {"name": "ppo", "num_layers_unfrozen": 1, "minibatch_size": 4}
        settings = {"algorithm": algorithm, "groups": 8, "token_budget": 40, "optimizer": {"lr": 0.01, "eps": 0.01}}
        trainer = training.trainer(tmp_path / name, model=model, **settings)
        if scorer:
            trainer.learner.scorer = scorer(trainer.agent, 40)
        rows.clear()
        trainer.learn()
        return training.weights(trainer), sum(rows)

    (once, few), (each_time, many) = learned("once"), learned("each time", Scorer)
    torch.testing.assert_close(once, each_time, atol=1e-5, rtol=0)
    assert few < many / 3


def test_a_trunk_above_weights_that_train_is_not_kept(tmp_path):
    model = tiny.model("llama", training.tokenizer())
    model.model.layers[0].requires_grad_(False)
    trainer = training.trainer(tmp_path, model=model, algorithm={"epochs": 2})
    assert trainer.learner.scorer.frozen_blocks.depth == 0


def test_a_model_that_was_trained_in_place_cannot_be_the_reference_of_its_resumed_run(tmp_path):
    first = training.trainer(tmp_path, algorithm={"kl_coef": 0.1}, steps=1)
    first.learn()
    with pytest.raises(UsageError, match="no longer the run's reference"):
        Trainer(first.config.model_copy(update={"steps": 2}))


def test_only_ppo_and_dpo_keep_a_reference_by_default(tmp_path):
    names = ["grpo", "ppo", "dpo", "sft", "opmd"]
    kept = [training.trainer(tmp_path, algorithm=name).learner.weights.reference is not None for name in names]
    assert kept == [False, True, True, False, False]


def test_an_encoder_is_part_of_the_frozen_trunk(tmp_path):
    trainer = training.trainer(tmp_path, "t5", algorithm={"name": "ppo", "num_layers_unfrozen": 1})
    trained = trainer.learner.weights.trainable
    assert all(name.startswith(("decoder.block.1.", "decoder.final", "lm_head", "heads")) for name in trained)
    assert any(name.startswith("decoder.block.1.") for name in trained)


def test_a_run_that_cannot_fit_is_refused_before_any_weight_is_read(tmp_path):
    AutoConfig.for_model("llama", hidden_size=65536, intermediate_size=2**19, num_hidden_layers=8).save_pretrained(
        tmp_path
    )
    with pytest.raises(UsageError, match=r"does not fit.*GiB free; train adapters with --lora"):
        Trainer(TrainConfig(model=tmp_path, env=training.Repeat))
    with pytest.raises(UsageError, match=r"lora\.target_modules.*q_prj"):
        Trainer(TrainConfig(model=tmp_path, env=training.Repeat, lora={"target_modules": ["v_proj", "q_prj"]}))


def test_q_heads_in_chunks_equal_those_in_one_piece(monkeypatch):
    def outputs():
        torch.manual_seed(0)
        made, hidden, actions = heads.ILQLHeads(4, 9, 2), torch.randn(7, 4), torch.randint(9, (7,))
        result = made(hidden, actions)
        (result["q"].sum() + result["q_logprobs"].sum()).backward()
        whole = torch.stack([target(hidden) for target in made.targets]).amin(0)
        torch.testing.assert_close(result["target_q"], whole[range(7), actions])
        return result, [weight.grad for weight in made.qs.parameters()]

    whole = outputs()
    monkeypatch.setattr(heads, "_CHUNK", 20)
    torch.testing.assert_close(outputs(), whole)


def test_target_heads_move_only_at_a_sync(tmp_path):
    algorithm = {"name": "ilql", "alpha": 0.25, "steps_for_target_q_sync": 2}
    trainer = training.trainer(tmp_path, algorithm=algorithm, data=[{"text": "red", "reward": 1}])
    q, target = trainer.learner.heads.qs[0][2].bias, trainer.learner.heads.targets[0][2].bias
    history = [target.clone()]
    trainer.learn(log_fn=lambda _: history.append(target.clone()))
    assert torch.equal(history[0], history[1])
    torch.testing.assert_close(history[2], 0.75 * history[0] + 0.25 * q.detach())


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_tuned_base_model_is_saved_with_the_end_of_turn_that_it_was_taught(tmp_path, lora):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    base = tiny.folder(tmp_path / "base", tokenizer=tokenizer)
    settings = {"algorithm": "sft", "data": [["a", "b"]], "steps": 1, "lora": lora, "device": "cpu"}
    Trainer(TrainConfig(model=base, output_dir=str(tmp_path / "run"), **settings)).learn()
    saved = tmp_path / "run" / "model"
    found = (
        GenerationConfig.from_pretrained(saved)
        if lora
        else AutoModelForCausalLM.from_pretrained(saved).generation_config
    )
    assert found.eos_token_id == tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
