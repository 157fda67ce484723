import pytest
import torch
from support.torch_models import assert_same_gradients, error, twins
from torch import nn

from pumice.torch import convolution, report

pytestmark = pytest.mark.usefixtures("one_torch_thread")

LAYERS = [
    (lambda: nn.Conv2d(3, 20, (3, 2), (2, 1), (1, 2), (1, 2)), (2, 3, 9, 8)),
    (lambda: nn.Conv2d(4, 32, 3, padding="same", groups=2, padding_mode="reflect"), (1, 4, 5, 6)),
    (lambda: nn.Conv2d(8, 5, 1, bias=False), (8, 1, 1)),
    (lambda: nn.Conv1d(6, 17, 4, 3, 2, padding_mode="circular"), (3, 6, 20)),
    (lambda: nn.Conv3d(2, 7, 2, 2), (1, 2, 4, 6, 5)),
]


@pytest.mark.parametrize("most", [1 << 24, 200])
@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_a_convolution_and_its_gradients_run_on_the_npu(emulator, monkeypatch, layer, shape, most):
    monkeypatch.setattr(convolution, "_MOST_VALUES", most)
    torch.manual_seed(0)
    model, reference = twins(nn.Sequential(layer(), nn.SiLU(inplace=True)), emulator)
    x = torch.randn(shape)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    y, expected = model(inputs[0]), reference(inputs[1])
    for result in (y, expected):
        result.square().sum().backward()
    assert y.shape == expected.shape and y.is_contiguous() and 0 < error(y, expected) < 1e-3
    assert error(inputs[0].grad, inputs[1].grad) < 2e-3
    assert_same_gradients(model, reference)
    (row,) = report(model).layers
    assert row.place == "NPU" and row.npu_macs == y.numel() * model[0].weight[0].numel()
    assert emulator.stats.npu_macs >= 3 * row.npu_macs and not emulator.stats.cpu_macs


def test_layouts_types_and_errors_are_pytorchs(emulator):
    model, reference = twins(nn.Conv2d(3, 8, 3), emulator)
    x = torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last)
    with torch.autocast("cpu"):
        y, expected = model(x), reference(x)
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    assert model(x[:0]).shape == (0, 8, 4, 4)
    for wrong in (x[:, :2], x[..., :2], x[0, 0], x.half()):
        with pytest.raises(RuntimeError) as theirs:
            reference(wrong)
        with pytest.raises(RuntimeError) as ours:
            model(wrong)
        assert str(ours.value) == str(theirs.value)


def test_the_report_counts_what_stays_with_pytorch(emulator):
    layers = [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8), nn.ConvTranspose2d(8, 2, 2, 2)]
    model, _ = twins(nn.Sequential(*layers), emulator)
    model(torch.randn(1, 3, 5, 5))
    found = report(model)
    counts = [(row.place, row.npu_macs, row.cpu_macs) for row in found.layers]
    assert counts == [("NPU", 25 * 24, 0), ("CPU", 0, 9 * 72), ("CPU", 0, 9 * 64)]
    assert found.npu_share == 600 / 1824 and "32.9% of these MACs" in str(found)
