"""As a script, this file is one rank of its test."""

import sys

import pytest
import torch
from torch import nn

import pumice.torch
from pumice.torch.finetune.team import Team


def network(seed):
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 8))
    return pumice.torch.offload(layers, "emulator")


def gradients(model, rows):
    x = torch.randn(16, 40, generator=torch.Generator().manual_seed(9))
    model(x[rows]).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("by_torchrun", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_ranks_give_the_gradients_of_the_joint_batch(tmp_path, by_torchrun):
    from support.ranks import run_ranks

    run_ranks([[__file__, tmp_path / str(rank)] for rank in range(2)], by_torchrun=by_torchrun)
    first, second = (torch.load(tmp_path / str(rank)) for rank in range(2))
    joint, alone = gradients(network(0), slice(16)), gradients(network(0), slice(8))
    assert torch.equal(first, second)
    assert (first - joint).abs().max() < 1e-4 * joint.abs().max() < (alone - joint).abs().max() / 99


def one_rank(rank):
    model = network(rank)
    model(torch.ones(1, 40))  # packs weights that the first rank's then replace
    together = nn.parallel.DistributedDataParallel(model)
    torch.save(gradients(together, slice(8 * rank, 8 * rank + 8)), sys.argv[1])


if __name__ == "__main__":
    with Team() as team:
        one_rank(team.rank)
