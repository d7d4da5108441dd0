"""The padded batch, and `run_agent_loop`, which plays and collates in one call."""

import pytest
import tiny
import torch
from games import Chatter, Recital
from playing import Echo
from speaking import speaker

from turngym.agents import TokenSequence
from turngym.envs import UsageError
from turngym.interactions import Episode, InteractionConfig, InteractionDataProto, InteractionManager, Turn, collate
from turngym.rl.learner.scoring import score

END = 2
EPISODES = [
    Episode(
        group=7,
        reward=3.0,
        turns=[Turn("", 1.0), Turn("", 2.0)],
        sequences=[
            TokenSequence([5, END, 6, END, 7], [0, 1, 0, 0, 1], [0, -1, 0, 0, -2], [-1, 0, -1, -1, 1], {4: (7, 8)})
        ],
    ),
    Episode(group=7, end="error", sequences=[TokenSequence([5, 6], [0, 1], [0, -1], [-1, 0])]),
    Episode(
        group=3,
        reward=9.0,
        turns=[Turn("", 4.0), Turn("", 5.0)],
        sequences=[
            TokenSequence([END, 5, 8, 9], [0, 0, 1, 0], [0, 0, -3, 0], [-1, -1, 0, 0]),
            TokenSequence([5, END], [0, 1], [0, -4], [-1, 1]),
        ],
    ),
]


def test_the_layout_when_padding_is_the_end_token():
    data = collate(EPISODES, pad_id=END)
    assert {name: tensor.tolist() for name, tensor in data.batch.items()} == {
        "prompts": [[2, 5], [2, 5], [2, 5]],
        "responses": [[2, 6, 2, 7], [8, 9, 2, 2], [2, 2, 2, 2]],
        "input_ids": [[2, 5, 2, 6, 2, 7], [2, 5, 8, 9, 2, 2], [2, 5, 2, 2, 2, 2]],
        "attention_mask": [[0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0], [0, 1, 1, 0, 0, 0]],
        "position_ids": [[0, 0, 1, 2, 3, 4], [0, 1, 2, 3, 0, 0], [0, 0, 1, 0, 0, 0]],
        "info_mask": [[0, 0, 1, 0, 0, 1], [0, 0, 1, 0, 0, 0], [0, 0, 1, 0, 0, 0]],
        "rollout_logprobs": [[0, 0, -1, 0, 0, -2], [0, 0, -3, 0, 0, 0], [0, 0, -4, 0, 0, 0]],
        "turn_index": [[-1, -1, 0, -1, -1, 1], [-1, -1, 0, 0, -1, -1], [-1, -1, 1, -1, -1, -1]],
        "token_rewards": [[0, 0, 1, 0, 0, 2], [0, 0, 4, 0, 0, 0], [0, 0, 5, 0, 0, 0]],
        "legal_index": [[-1, -1, -1, -1, -1, 0], [-1] * 6, [-1] * 6],
        "episode_index": [0, 2, 2],
        "group_index": [0, 1, 1],
    }
    assert data.no_tensor_batch["episodes"] == [EPISODES[0], EPISODES[2], EPISODES[2]]
    assert data.no_tensor_batch["legal_tokens"] == [[(7, 8)], [], []]


def test_rows_can_be_picked_and_give_their_sequences_back():
    data, sequences = collate(EPISODES, pad_id=END), EPISODES[0].sequences + EPISODES[2].sequences
    assert data.sequences() == sequences
    assert data[1:].sequences() == data[torch.tensor([False, True, True])].sequences() == sequences[1:]
    assert data[0].sequences() == sequences[:1]


def test_no_episodes_make_an_empty_batch():
    assert len(collate([EPISODES[1]])) == 0 and collate([]).batch["input_ids"].shape == (0, 0)


def test_run_agent_loop_resets_the_instances_and_leaves_them_open():
    class Mine(Chatter):
        def close(self):
            self.left = "closed"

    envs = [Mine(turns=1), Mine(turns=3)]
    given = InteractionDataProto(no_tensor_batch={"envs": envs})
    data = InteractionManager(speaker(["Hi"])).run_agent_loop(given)
    assert data.batch["token_rewards"].sum(1).tolist() == [1, 3] and data.batch["info_mask"].sum(1).tolist() == [3, 9]
    assert [env.left for env in envs] == [0, 0]
    assert given == InteractionDataProto(no_tensor_batch={"envs": envs})


def test_run_agent_loop_starts_from_init_prompts_without_a_reset():
    envs, prompts = [Recital(["T", "a", "end"]) for _ in range(2)], [[{"role": "user", "content": "Mine"}], "Text"]
    envs[0].at, envs[1].at = 0, 1
    given = InteractionDataProto(no_tensor_batch={"envs": envs, "init_prompts": prompts})
    histories = InteractionManager(speaker(["Hi"])).run_agent_loop(given).no_tensor_batch["inter_histories"]
    assert [[m["content"] for m in h] for h in histories] == [["Mine", "Hi", "a", "Hi", "end"], ["Text", "Hi", "end"]]
    assert len(prompts[0]) == 1


def test_run_agent_loop_plays_one_turn_from_token_ids():
    agent, ids, mask = tiny.agent("gpt2"), torch.tensor([[2, 2, 9], [7, 2, 8]]), torch.tensor([[0, 1, 1], [1, 1, 1]])
    manager = InteractionManager(agent, InteractionConfig(max_response_length=5, temperature=0))
    data = manager.run_agent_loop(InteractionDataProto({"input_ids": ids, "attention_mask": mask}))
    expected = agent.model.eval().generate(
        ids, attention_mask=mask, max_new_tokens=5, do_sample=False, pad_token_id=END
    )
    assert torch.equal(data.batch["input_ids"], expected) and torch.equal(data.batch["attention_mask"][:, :3], mask)
    torch.testing.assert_close(score(agent, data), data.batch["rollout_logprobs"], atol=1e-4, rtol=0)


def test_run_agent_loop_warns_of_a_crash_and_gives_it_the_lowest_reward():
    manager = InteractionManager(speaker(["raise"]))
    with pytest.warns(UserWarning, match=r"(?s)1 of 2 episodes failed.*boom"):
        data = manager.run_agent_loop(InteractionDataProto(no_tensor_batch={"envs": [Echo(), Chatter()]}))
    assert data.batch["token_rewards"].sum(1).tolist() == [-2, 3]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (InteractionDataProto(), "needs `envs`"),
        (InteractionDataProto(no_tensor_batch={"envs": [Chatter()] * 2}), "instance of its own"),
        (InteractionDataProto({"input_ids": torch.ones(1, 2), "attention_mask": torch.zeros(1, 2)}), "no token"),
    ],
)
def test_run_agent_loop_names_what_is_wrong_with_its_input(given, cause):
    with pytest.raises(UsageError, match=cause):
        InteractionManager(speaker(["Hi"])).run_agent_loop(given)


def test_a_loop_of_ones_own_learns_with_score():
    class SayB(Chatter):
        def step(self, action):
            return "", float(action == "b"), True, False, {}

    agent = tiny.agent()
    manager, optimizer = InteractionManager(agent), torch.optim.Adam(agent.model.parameters(), 0.02)
    for step in range(8):
        data = manager.collate(
            manager.rollout(SayB, group_size=16, seed=step, env_args={"info": {"choices": list("abc")}})
        )
        rewards = data.batch["token_rewards"].sum(1, keepdim=True)
        (-score(agent, data) * (rewards - rewards.mean())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert rewards.mean() > 0.9
