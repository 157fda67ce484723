import torch
from support.faults import JOB_FAULTS, arm, events
from torch import nn

from pumice.torch import offload


def test_a_fault_at_any_job_of_a_training_step_changes_no_gradient(npu):
    torch.manual_seed(0)
    model = offload(nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 8)), npu)
    inputs = torch.randn(2, 16, 32)

    def gradients(x):
        model.zero_grad()
        model(x).square().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    expected = [gradients(x) for x in inputs]
    (jobs,) = events(npu._machine, lambda: gradients(inputs[1]), "timeouts").values()
    for job in range(jobs):
        arm(npu._machine, JOB_FAULTS[job % 3], after=job)
        assert torch.equal(gradients(inputs[job % 2]), expected[job % 2])
    assert npu.stats.retries == jobs >= 5 and not torch.equal(*expected)
