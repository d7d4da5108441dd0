"""Each family in the manual's table runs on the fast path, matches its stock class, and is saved as that class."""

import json
import re

import families
import peft
import pytest
import torch
import training
import transformers
from manual import ROOT
from safetensors.torch import load_file
from stock import assert_matches_stock, play, stock_copy

from turngym.agents import load_agent
from turngym.agents.model.adapters import with_lora

QUICK = "Qwen3.5", "Nemotron-H"
each_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in families.FAMILIES]
)


def published_class(folder):
    return getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])


@each_family
@pytest.mark.parametrize("kernels", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_logprobs_and_gradients_match_with_eviction_choices_and_lora(name, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("TURNGYM_KERNELS", kernels)
    agent = load_agent(families.folder(tmp_path, name), dtype="float32", pool_tokens=200)
    assert agent.fast, agent.path
    assert type(agent.model) is published_class(tmp_path)
    episodes = play(agent)
    assert sum(len(episode.sequences[-1].tokens) for episode in episodes) > 2 * 200
    assert_matches_stock(agent, episodes)

    agent.model.zero_grad()
    agent.model = with_lora(agent.model, 2, 4, ["all-linear"], "lora")
    for path, weight in agent.model.named_parameters():
        if "lora_B" in path:
            weight.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    assert_matches_stock(agent, play(agent, info={"choices": ["go left", "go right", "stay"]}))


@each_family
@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_trained_model_or_adapter_opens_in_the_class_that_it_came_in(name, lora, tmp_path):
    source, ids = tmp_path / "source", torch.arange(8)[None]
    families.folder(source, name, training.tokenizer())
    (source / "preprocessor_config.json").write_text('{"size": 16}')
    trainer = training.trainer(tmp_path / "run", model=source, lora=lora, env_args={"choices": True}, steps=1)
    trainer.learn()
    kind, saved = published_class(source), tmp_path / "run/model"
    before = kind.from_pretrained(source)(input_ids=ids).logits
    if lora:
        opened = peft.PeftModel.from_pretrained(kind.from_pretrained(source), saved)
        assert not [key for key in load_file(saved / "adapter_model.safetensors") if re.search("vision|visual", key)]
    else:
        opened, report = kind.from_pretrained(saved, output_loading_info=True)
        assert published_class(saved) is kind and not report["missing_keys"] and not report["unexpected_keys"]
    after = opened(input_ids=ids).logits
    torch.testing.assert_close(after, stock_copy(trainer.agent)(input_ids=ids).logits)
    assert (after - before).abs().max() > 1e-4
    assert (saved / "preprocessor_config.json").exists() == bool(families.FAMILIES[name][2])
    assert load_agent(saved).fast


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_what_the_text_only_class_saved_resumes_in_the_whole_model(lora, tmp_path):
    """Version 0.1.0 opened Qwen3.5 without its tower, so its checkpoints name the weights differently."""
    source, settings = families.folder(tmp_path / "source", "Qwen3.5", training.tokenizer()), {"lora": lora}
    text_only = transformers.AutoModelForCausalLM.from_pretrained(source)
    old = training.trainer(tmp_path / "old", model=text_only, env_args={"choices": True}, **settings)
    old.learn()
    new = training.trainer(tmp_path / "new", model=source, env_args={"choices": True}, **settings)
    new.load(old.save())
    torch.testing.assert_close(training.weights(new), training.weights(old), atol=0, rtol=0)
    old_moments, new_moments = (each.learner.optimizer.adamw.state.values() for each in (old, new))
    assert {each["exp_avg"].sum().item() for each in old_moments} == {
        each["exp_avg"].sum().item() for each in new_moments
    }
    ids = torch.arange(8)[None]
    torch.testing.assert_close(*(agent.model(ids).logits for agent in (load_agent(tmp_path / "old/model"), old.agent)))


def test_the_manual_lists_these_families():
    listed = re.findall(r"^\|([^|]+)\|`(\w+)`\|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    assert listed == [(name, kind) for name, (kind, _, _) in families.FAMILIES.items()]
