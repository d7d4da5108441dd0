from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def recordable_operators():
    """Gives the operators of an agent's pass. It fails if one reads a number back or uploads one, as no graph can."""

    def operators(agent):
        seen = set()

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
                seen.add(operator)
                return operator(*args, **(kwargs or {}))

        network, ids = agent.network(frozen=True), torch.tensor([[1, 2, 0, 0]], device=agent.device)
        with torch.no_grad(), Watch():
            network.body(input_ids=ids, position_ids=ids, use_cache=False, attend=lambda layer, q, *rest: q)
        tags = {tag for operator in seen for tag in operator.tags}
        assert torch.ops.aten.lift_fresh.default not in seen
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & tags
        return seen

    return operators
