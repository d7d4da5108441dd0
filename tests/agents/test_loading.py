"""The forms that `load_agent` takes, and what it says of the ones that it cannot."""

import pytest
import tiny
import torch
from games import Chatter
from peft import LoraConfig, get_peft_model
from speaking import recite, source_of
from transformers import AutoModelForCausalLM

from turngym.agents import ScriptedAgent, load_agent
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.folder(tmp_path_factory.mktemp("model"))


def played(agent, **config):
    manager = InteractionManager(agent, InteractionConfig(max_response_length=4, **config))
    return [[s.tokens for s in episode.sequences] for episode in manager.rollout(Chatter, groups=3, seed=0)]


def test_a_folder_plays_as_the_live_model_that_was_saved_in_it(folder):
    assert played(load_agent(folder, dtype="float32")) == played(tiny.agent())


@pytest.mark.parametrize(("trainable", "held"), [(True, torch.float32), (False, torch.bfloat16)])
def test_only_weights_that_train_keep_float32_masters(folder, trainable, held):
    agent = load_agent(folder, dtype="bfloat16", trainable=trainable)
    assert (agent.model.dtype, agent.dtype) == (held, torch.bfloat16)


def test_an_adapter_folder_brings_its_base_model_and_tokenizer(folder, tmp_path):
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder), LoraConfig(init_lora_weights=False, lora_alpha=99)
    )
    model.save_pretrained(tmp_path)
    expected = played(load_agent(model, folder, dtype="float32"), temperature=0)
    assert (
        played(load_agent(tmp_path, dtype="float32"), temperature=0) == expected != played(tiny.agent(), temperature=0)
    )


def test_a_template_and_its_variables_replace_the_models_without_changing_its_tokenizer():
    tokenizer, options = tiny.tokenizer(), {"enable_thinking": False}
    agent = load_agent(tiny.model(), tokenizer, chat_template=source_of("qwen3"), chat_template_kwargs=options)
    assert "</think>" in agent.chat.decode(played(agent)[0][0])
    assert tokenizer.chat_template == tiny.CHATML


def test_the_models_generation_settings_add_their_end_ids():
    model = tiny.model()
    model.generation_config.eos_token_id = list(range(3, 259))
    assert {turn.stop for turn in recite(load_agent(model, tiny.tokenizer()), "Task", "On", "End").turns} == {"eos"}


class Actor:
    """Has only `generate`, as MemGen's model does."""

    def __init__(self):
        self.inner, self.tokenizer, self.configs = tiny.model("gpt2").eval(), tiny.tokenizer(), []

    def generate(self, input_ids, attention_mask, generation_config):
        self.configs.append(generation_config)
        return self.inner.generate(input_ids, attention_mask=attention_mask, generation_config=generation_config)


def test_an_object_with_generate_plays_as_its_model_does():
    actor = Actor()
    assert played(load_agent(actor), temperature=0, trigger_do_sample=True) == played(tiny.agent("gpt2"), temperature=0)
    assert {(c.weaver_do_sample, c.trigger_do_sample, c.max_new_tokens) for c in actor.configs} == {(False, True, 4)}


def test_an_object_with_generate_refuses_choices():
    with pytest.raises(UsageError, match="cannot keep to choices"):
        recite(load_agent(Actor()), ("Task", {"choices": ["a", "b"]}), "End")


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (["./no/such/model"], {}, "there is no model folder ./no/such/model"),
        (["not a name"], {}, "cannot load the model 'not a name'"),
        ([""], {}, "cannot load the model"),
        ([object()], {}, "neither a transformers model nor"),
        ([tiny.model()], {}, "needs its tokenizer"),
        ([tiny.model(vocab_size=50), tiny.tokenizer()], {}, "259 tokens and the model 50"),
        ([tiny.model(), tiny.tokenizer()], {"dtype": "int4"}, "int4"),
        ([tiny.model(), tiny.tokenizer()], {"device": "abacus"}, "abacus"),
        ([tiny.model(), tiny.tokenizer()], {"memory_fraction": 80}, "memory_fraction"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(arguments, options, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        load_agent(*arguments, **options)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer*"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_incomplete_folder_is_refused(tmp_path, family, missing):
    tiny.folder(tmp_path, family)
    for file in tmp_path.glob(missing):
        file.unlink()
    with pytest.raises(UsageError, match="tokenizer" if missing == "tokenizer*" else "cannot load the model"):
        load_agent(tmp_path)


@pytest.mark.parametrize("script", ["one reply", []])
def test_a_script_is_a_list_or_a_function(script):
    with pytest.raises(UsageError, match="a script is"):
        ScriptedAgent(script)
