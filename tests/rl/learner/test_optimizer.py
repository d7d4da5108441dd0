import pytest
import torch
import training

from turngym.rl import register_loss
from turngym.rl.config.sections import OptimizerConfig
from turngym.rl.learner.optimizer import Optimizer, learning_rate


def test_the_fused_step_equals_clipping_and_then_adamw():
    random = torch.Generator().manual_seed(0)
    ours = {name: torch.nn.Parameter(torch.randn(37, 5, generator=random)) for name in "ab"}
    theirs = [torch.nn.Parameter(weight.detach().clone()) for weight in ours.values()]
    optimizer, stock = (
        Optimizer(ours, OptimizerConfig(weight_decay=0.1)),
        torch.optim.AdamW(theirs, 0.01, weight_decay=0.1),
    )
    for size in (100, 0.001, 3):
        for one, other in zip(ours.values(), theirs, strict=True):
            other.grad = torch.randn(37, 5, generator=random) * size
            one.grad = other.grad.clone()
        assert optimizer.step(0.01) == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs, 1.0).item())
        stock.step()
    torch.testing.assert_close(list(ours.values()), theirs)


@pytest.mark.parametrize(
    ("schedule", "after"), [("constant", [4, 4, 4]), ("linear", [4, 3, 2]), ("cosine", [4, 3.25, 1.75])]
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, after):
    config = OptimizerConfig(lr=4, min_lr=1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(config, step, 5) for step in range(1, 6)] == pytest.approx([2, 4, *after])


def test_a_loss_that_reads_only_a_head_trains_tied_embeddings(tmp_path):
    @register_loss
    def values_alone(now, batch, config):
        return (now.heads["values"] - 1) ** 2

    algorithm = {"name": "ppo", "loss": "values_alone", "num_layers_unfrozen": -1}
    trainer = training.trainer(tmp_path, shape={"tie_word_embeddings": True}, algorithm=algorithm, steps=1)
    before = trainer.agent.model.lm_head.weight.clone()
    trainer.learn()
    assert not torch.equal(trainer.agent.model.lm_head.weight, before)
