"""The three trainings in the one loop, what they save, and what they refuse."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
import tiny
import torch
import training
from safetensors.torch import load_file

from turngym.agents import ScriptedAgent, load_agent
from turngym.cli.main import main
from turngym.envs import UsageError
from turngym.interactions import InteractionConfig, InteractionManager, read_episodes
from turngym.rl import RolloutConfig, TrainConfig, evaluate
from turngym.rl.learner.scoring import Scorer

SMALL = {"prompt_latents_len": 2, "inference_latents_len": 1, "r": 4, "delimiters": ["d"]}
CHATS = [training.chat(word, word) for word in training.WORDS]
TRAININGS = {
    "weaver by sft": {"algorithm": "sft", "data": CHATS, "memory": SMALL},
    "weaver by grpo": {"memory": SMALL, "algorithm": {"entropy_coef": 0.01}},
    "trigger by grpo": {"memory": SMALL | {"train": "trigger"}, "algorithm": {"entropy_coef": 0.01}},
}


def own(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.agent.memory.own().items()}


class Uneven(training.Repeat):
    """Pays each episode of a group something else, so that any policy has a gradient."""

    def step(self, action):
        observation, _, ended, cut, info = super().step(action)
        return observation, float(len(action) + sum(map(ord, action)) % 7), ended, cut, info


@pytest.mark.parametrize("name", TRAININGS)
def test_a_training_moves_only_its_part_and_resumes_as_if_it_never_stopped(tmp_path, name):
    def run(folder, steps):
        settings = {"env": Uneven, "shape": {"initializer_range": 0.2}, "groups": 2, **TRAININGS[name]}
        return training.trainer(tmp_path / folder, steps=steps, **settings)

    whole = run("whole", 3)
    before, reasoner = own(whole), [weight.clone() for weight in whole.agent.model.parameters()]
    metrics, after = whole.learn(), own(whole)
    moved = {key for key in before if not torch.equal(before[key], after[key])}
    assert {key.split(".")[0] for key in moved} == {name.split()[0]}
    assert all(
        any(piece in key for key in moved) for piece in ("lora_A", "lora_B", "ward" if "weaver" in name else "head")
    )
    assert all(map(torch.equal, reasoner, whole.agent.model.parameters(), strict=True))
    assert all(line["logprob_gap"] < 1e-5 for line in metrics if "grpo" in name)

    run("cut", 2).learn()
    resumed = run("cut", 3)
    assert resumed.progress.step == 2
    resumed.learn()
    torch.testing.assert_close(own(resumed), after, atol=1e-5, rtol=0)


def test_splitting_does_not_change_the_update(tmp_path):
    gradients = [
        training.first_gradient(
            training.trainer(tmp_path / str(n), env=Uneven, steps=1, groups=2, memory=SMALL, token_budget=n)
        )
        for n in (30, 4000)
    ]
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()


@pytest.mark.parametrize("most", [1, None])
def test_only_so_many_turns_of_an_episode_are_learned_from(tmp_path, most):
    trainer = training.trainer(
        tmp_path, **TRAININGS["weaver by sft"] | {"memory": {"max_prompt_aug_num": most} if most else {}}, groups=16
    )
    batch, sample = trainer.strategy.sample(1)[0], trainer.strategy.sample
    trainer.strategy.sample = lambda step: sample(step)._replace(batch=batch)
    trainer.step()
    learned = {tuple(turns[mask].unique().tolist()) for turns, mask in zip(batch.turns, batch.mask, strict=True)}
    assert learned == ({(0,), (1,)} if most == 1 else {(0, 1)})


@pytest.mark.parametrize("algorithm", ["ppo", {"name": "grpo", "kl_coef": 0.1}])
def test_a_critic_and_a_reference_work_with_the_weaver(tmp_path, algorithm):
    lines = training.trainer(tmp_path, env=Uneven, memory=SMALL, algorithm=algorithm, groups=2).learn()
    assert lines[0]["kl"] < 1e-8 < lines[1]["kl"]


def test_the_model_folder_is_small_and_opens_as_the_agent_that_was_trained(tmp_path):
    base = tiny.folder(tmp_path / "base", tokenizer=training.tokenizer())
    trainer = training.trainer(tmp_path / "run", model=base, env=Uneven, memory=SMALL, groups=2, steps=1)
    trainer.learn()
    folder = tmp_path / "run" / "model"
    assert [file.name for file in folder.glob("*.safetensors")] == ["memory.safetensors"]
    assert load_file(folder / "memory.safetensors").keys() == own(trainer).keys()

    opened = load_agent(folder, dtype="float32")
    sequences = [each for episode in read_episodes(tmp_path / "run") for each in episode.sequences]
    assert sequences and all(each.decisions for each in sequences)
    assert torch.equal(*(Scorer(agent)(sequences).logprobs for agent in (opened, trainer.agent)))

    second = training.trainer(tmp_path / "second", model=str(folder), memory={"train": "trigger"})
    assert second.config.memory.prompt_latents_len == 2
    assert all(torch.equal(own(second)[name], weight) for name, weight in own(trainer).items())

    with pytest.raises(UsageError, match=r"other models or \[memory\] settings.*lora_A"):
        load_agent(folder, memory={"r": 8})
    (folder / "memory.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UsageError, match="format is 2"):
        load_agent(folder)


def test_a_live_agent_is_trained_in_place_in_bfloat16_and_its_memory_opens_beside_its_model(tmp_path):
    words = training.tokenizer()
    model = tiny.model(tokenizer=words)
    agent = load_agent(model, words, dtype="bfloat16", memory=SMALL)
    trainer = training.trainer(tmp_path, model=agent, env=Uneven, groups=1, steps=1)
    (line,) = trainer.learn()
    assert trainer.agent is agent and line["grad_norm"] > 0 and line["logprob_gap"] < 0.01
    with pytest.raises(UsageError, match="names no reasoner"):
        load_agent(tmp_path / "model")
    agent.memory.save_pretrained(tmp_path / "own")
    assert len({file.stat().st_mode for file in (tmp_path / "own").iterdir()}) == 1
    opened = load_agent(model, words, memory={"weights": tmp_path / "own"})
    torch.testing.assert_close(opened.memory.own(), own(trainer), atol=0, rtol=0)


def test_the_commands_take_memory_from_a_section_a_flag_or_a_saved_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.folder("base", tokenizer=training.tokenizer())
    Path("run.toml").write_text(
        'model = "base"\nenv = "training:Repeat"\ngroups = 1\nsteps = 1\neval_interval = 0\n'
        "[interaction]\nmax_response_length = 1\n[eval]\ngroups = 2\n[memory]"
    )
    for folder, command in {
        "one": "train run.toml",
        "two": "train run.toml --model one/model --memory.train trigger",
        "evaluated": "eval run.toml --model two/model",
        "played": "rollout --model two/model --env training:Repeat --groups 1 --interaction.max-response-length 1",
    }.items():
        assert not main([*command.split(), "--output-dir", folder])
        decisions = [each for episode in read_episodes(folder) for s in episode.sequences for each in s.decisions]
        assert {each.logprob is None for each in decisions} == {folder == "one"}


@pytest.mark.parametrize(
    ("part", "flags", "varied"),
    [
        ("weaver", {}, (True, False)),
        ("trigger", {}, (False, True)),
        ("weaver", {"weaver_do_sample": False, "trigger_do_sample": True}, (False, True)),
        ("trigger", {"weaver_do_sample": True, "trigger_do_sample": False}, (True, False)),
        ("trigger", {"weaver_do_sample": True, "temperature": 0}, (False, False)),
    ],
)
def test_what_is_sampled_follows_the_part_being_trained_unless_it_is_set(part, flags, varied):
    agent = tiny.agent(tokenizer=training.tokenizer(), memory=SMALL | {"train": part, "trigger": True})
    manager = InteractionManager(agent, InteractionConfig(max_turns=1, max_response_length=2, **flags))
    sequences = [episode.sequences[0] for episode in manager.rollout(training.Repeat, group_size=16, seed=0)]
    choices = {tuple(each.inserted for each in sequence.decisions) for sequence in sequences}
    first = {sequence.decisions[0].inserted for sequence in sequences}
    replies = {(tuple(sequence.tokens), tuple(each.inserted for each in sequence.decisions)) for sequence in sequences}
    assert (len(replies) > len(choices), len(first) > 1) == varied


class Generating:
    tokenizer = tiny.tokenizer()

    def generate(self, input_ids, attention_mask, generation_config):
        raise AssertionError("it has started")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda: "openai:some-model", "cannot take latents"),
        (lambda: ScriptedAgent(["red"]), "cannot take latents"),
        (Generating, "cannot take latents"),
        (lambda: tiny.model("t5"), "needs the fast path.*encoder-decoder"),
    ],
)
def test_what_cannot_take_latents_refuses_before_it_starts(tmp_path, model, words):
    with pytest.raises(UsageError, match=words):
        evaluate(model=model(), tokenizer=tiny.tokenizer(), env=training.Repeat, memory={}, output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"memory": {}, "lora": {}}, r"excludes \[lora\]"),
        ({"memory": {"prompt_latent_len": 4}}, "did you mean 'prompt_latents_len'"),
        ({"memory": {"weights": "nowhere"}}, "not a saved memory"),
        ({"memory": {}, "interaction": {"weaver_do_sample": False}}, "cannot explore"),
        ({"memory": {}, "interaction": {"trigger_do_sample": True}}, "needs a trigger"),
        ({"memory": {"train": "trigger"}, "interaction": {"trigger_do_sample": False}}, "cannot explore"),
        ({"memory": {"train": "trigger"}, "algorithm": "sft", "data": CHATS}, "use grpo"),
        ({"memory": {"trigger": True}, "algorithm": "rft"}, "not the trigger's decisions"),
        ({"memory": {"train": "trigger"}, "algorithm": "dapo"}, "penalty_factor to 0"),
        ({"interaction": {"weaver_do_sample": True}}, r"without \[memory\]"),
    ],
)
def test_settings_that_would_learn_nothing_are_refused_before_a_model_loads(settings, words):
    with pytest.raises(UsageError, match=words):
        TrainConfig(model="absent", env=training.Repeat, **settings)


def test_a_run_without_memory_has_none_of_it(tmp_path):
    assert RolloutConfig(model="absent").memory is None
    training.trainer(tmp_path, steps=1, groups=1).learn()
    assert "decisions" not in next((tmp_path / "episodes").iterdir()).read_text()


SHIFTED = dict(zip(training.WORDS, [*training.WORDS[1:], training.WORDS[0]], strict=True))


class SameOrNext(gymnasium.Env):
    """Three words. The answer to red or blue is the word itself, and to green or gold the next in the list."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.words = self.np_random.choice(training.WORDS, 3).tolist()
        return self.words[0], {"choices": training.WORDS}

    def step(self, action):
        word = self.words.pop(0)
        reward = (action == (word if word in ("red", "blue") else SHIFTED[word])) / 3
        return "".join(self.words[:1]), reward, not self.words, False, {"choices": training.WORDS}


def lessons(answer):
    rounds = torch.randint(4, (256, 3), generator=torch.Generator().manual_seed(0)).tolist()
    return [[text for at in row for text in (training.WORDS[at], answer(training.WORDS[at]))] for row in rounds]


@pytest.mark.slow
def test_where_latents_help_at_some_points_and_hurt_at_others_the_trigger_beats_always_and_never(tmp_path):
    def train(name, model, lr, steps, **settings):
        settings |= {"env": SameOrNext, "groups": 16, "steps": steps, "optimizer": {"lr": lr}}
        training.trainer(tmp_path / name, model=model, **settings).learn()
        return str(tmp_path / name / "model")

    # The reasoner repeats every word, and the weaver makes it give the next: each is right half of the time.
    memory = {"prompt_latents_len": 2, "max_inference_aug_num": 0}
    never = train("reasoner", None, 3e-3, 120, algorithm="sft", data=lessons(str), shape={"initializer_range": 0.1})
    always = train("weaver", never, 1e-2, 150, algorithm="sft", data=lessons(SHIFTED.get), memory=memory)
    trained = train("trigger", always, 1e-2, 40, memory={"train": "trigger"})
    options = {"env": SameOrNext, "dtype": "float32", "eval": {"temperature": 0, "groups": 256}}
    rewards = [evaluate(model=model, **options)["reward/mean"] for model in (never, always, trained)]
    print("never, always, trained:", rewards)
    assert rewards[2] > max(rewards[:2]) + 0.25


@pytest.mark.slow
def test_the_benchmark_plays_both_methods():
    command = [sys.executable, "-m", "benchmarks.memory", "smoke", "--every", "0"]
    figures = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    assert figures["turngym, insertions"] == figures["published, insertions"] > 0
