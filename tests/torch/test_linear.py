import copy
import gc
import io
import pickle

import pytest
import torch
from support.torch_models import assert_same_gradients, error, twins
from torch import nn

import pumice
from pumice.driver.discovery import open_driver
from pumice.emulator.machine import Machine
from pumice.runtime.device import Device
from pumice.runtime.opening import device_on
from pumice.torch import offload, operators, report, restore
from pumice.torch.engine import bucket, fingerprint

pytestmark = pytest.mark.usefixtures("one_torch_thread")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(37, 70), nn.SiLU(inplace=True), nn.Linear(70, 5, bias=False))


def test_all_three_products_run_on_the_device(device):
    model, reference = twins(network(), device)
    x = torch.randn(2, 16, 37)
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    y, expected = model(inputs[0]), reference(inputs[1])
    for result in (y, expected):
        result.square().sum().backward()
    assert 0 < error(y, expected) < 1e-3
    assert error(inputs[0].grad, inputs[1].grad) < 2e-3
    assert_same_gradients(model, reference)
    macs = 3 * 32 * (37 * 70 + 70 * 5)
    counted = (device.stats.npu_macs, device.stats.cpu_macs)
    assert counted == ((macs, 0) if device.cores else (0, macs))
    assert {layer.place for layer in report(model).layers} == {"NPU" if device.cores else "CPU"}


@pytest.mark.parametrize("shape", [(37,), (1, 37), (3, 7, 37), (131, 37), (0, 37)])
def test_any_number_of_rows(emulator, shape):
    model, reference = twins(network(), emulator)
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    y, expected = model(x), reference(x)
    assert y.shape == expected.shape and y.is_contiguous()
    torch.testing.assert_close(y, expected, atol=2e-3, rtol=0)
    y.sum().backward()
    expected.sum().backward()
    assert_same_gradients(model, reference)


def test_buckets_are_few_and_waste_little():
    assert len({bucket(size) for size in range(1, 1025)}) <= 25
    assert all(size <= bucket(size) <= max(size + 15, 1.25 * size) for size in range(1, 5000))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 4e-3)])
def test_half_precision_parameters(npu, dtype, tolerance):
    model, reference = twins(network().to(dtype), npu)
    x = torch.randn(9, 37, dtype=dtype)
    assert error(model(x), reference(x)) < tolerance
    for each in (model, reference):
        each(x).sum().backward()
    assert_same_gradients(model, reference, tolerance)
    assert npu.stats.npu_macs and not npu.stats.cpu_macs


def test_autocast_gives_pytorchs_type(emulator):
    model, reference = twins(network(), emulator)
    x = torch.randn(9, 37)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = model(x), reference(x)
    assert error(y, expected) < 2e-2
    (y.sum() + expected.sum()).backward()
    assert_same_gradients(model, reference, 2e-2)


def test_float64_stays_with_pytorch(emulator):
    model, reference = twins(network().double(), emulator)
    x = torch.randn(4, 37, dtype=torch.float64)
    assert torch.equal(model(x), reference(x))
    assert all(row.place == "CPU" and "float64" in row.reason for row in report(model).layers)


def test_wrong_input_gets_pytorchs_error(emulator):
    model = offload(network(), emulator)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(4, 36))
    with pytest.raises(RuntimeError, match="dtype"):
        model(torch.randn(4, 37).bfloat16())
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        offload("gpt2")
    with pytest.raises(TypeError, match=r"pumice\.Device"):
        offload(model, torch.device("cpu"))
    with pytest.raises(pumice.DeviceError, match="cuda"):
        offload(model, "cuda")
    assert report(model).device == emulator.describe()


def test_values_beyond_fp16_and_non_finite_ones_pass_through(emulator):
    model, reference = twins(nn.Linear(37, 8, bias=False), emulator)
    x = torch.randn(4, 37) * torch.tensor([[1e20], [1e-20], [1], [1]])
    x[3, 0] = torch.nan
    y, expected = model(x), reference(x)
    assert all(error(y[row], expected[row]) < 2e-3 for row in range(3)) and y[3].isnan().all()


def test_second_derivatives(emulator):
    model, reference = twins(network(), emulator)
    x = torch.randn(6, 37, requires_grad=True)
    for each in (model, reference):
        (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(model, reference)


def test_operators_keep_the_rules_of_torch_library(emulator):
    layer = offload(nn.Linear(8, 4), emulator)
    x, handle = torch.randn(3, 8, requires_grad=True), layer.forward.handle
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(
        operators.linear, (x, layer.weight, True, handle, True), test_utils=checks
    )
    torch.library.opcheck(operators.matmul, (x, torch.randn(8, 2), handle), test_utils=checks)


def step(optimizer, **options):
    def change(layer):
        layer.weight.grad = torch.ones_like(layer.weight)
        optimizer([layer.weight], lr=0.1, **options).step()

    return change


def swap_two_rows(layer):
    layer.weight.data[[0, 1]] = layer.weight.data[[1, 0]]


CHANGES = {
    "sgd": step(torch.optim.SGD),
    "fused adamw": step(torch.optim.AdamW, fused=True),
    "foreach adamw": step(torch.optim.AdamW, foreach=True),
    "data in place": lambda layer: layer.weight.data.neg_(),
    "one element": lambda layer: layer.weight.data[-1, -1].add_(5),
    "swapped rows": swap_two_rows,
    "numpy": lambda layer: layer.weight.detach().numpy()[2].fill(1),
    "data replaced": lambda layer: setattr(layer.weight, "data", torch.randn(7, 33)),
    "strided": lambda layer: setattr(layer.weight, "data", torch.randn(33, 7).T),
    "resized": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(9, 33))),
    "loaded": lambda layer: layer.load_state_dict({"weight": torch.randn(7, 33)}),
    "parametrized": nn.utils.parametrizations.spectral_norm,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("trains", [False, True])
def test_a_changed_weight_is_seen_forward_and_backward(emulator, change, trains):
    layer = offload(nn.Linear(33, 7, bias=False), emulator).requires_grad_(trains)
    x = torch.randn(4, 33, requires_grad=True)
    before = layer(x)
    before.sum().backward()
    change(layer)
    y, expected = layer.requires_grad_(trains).eval()(x), x @ layer.weight.T
    assert error(y, expected) < 2e-3 < error(before, expected[:, :7])
    slopes = [torch.autograd.grad(result.square().sum(), x)[0] for result in (y, expected)]
    assert error(*slopes) < 2e-3


@pytest.mark.parametrize("trains", [False, True])
def test_a_change_between_the_passes_is_seen_as_pytorch_sees_it(emulator, trains):
    pair, x = twins(nn.Linear(33, 7).requires_grad_(trains), emulator), torch.randn(4, 33)
    inputs = [x.clone().requires_grad_() for _ in pair]
    for layer, given in zip(pair, inputs, strict=True):
        layer(given).sum().backward()
        y = layer(given)
        layer.weight.data.mul_(3), given.data.neg_()
        y.sum().backward()
    assert error(inputs[0].grad, inputs[1].grad) < 2e-3
    assert not trains or pair[0].weight.grad.abs().max() < 1e-2 * x.sum(0).abs().max()


def test_the_fingerprint_sees_every_bit_whatever_the_threads():
    weight = torch.zeros(301, 1001, dtype=torch.bfloat16)
    bits, seen = weight.view(torch.int16).view(-1), {fingerprint(weight)}
    for index in (0, 1, 2, 3, 150_000, -2, -1):
        for bit in range(16):
            bits[index] = -(1 << 15) if bit == 15 else 1 << bit
            seen.add(fingerprint(weight))
        bits[index] = 0
    assert len(seen) == 1 + 7 * 16
    weight.normal_()
    assert len({fingerprint(weight.clone()) for _ in range(5)}) == 1


def test_weights_are_packed_when_needed_and_no_more(emulator, monkeypatch):
    packed, pack, update = [], Device.pack, pumice.Weight.update
    monkeypatch.setattr(Device, "pack", lambda *a, **k: packed.append("new") or pack(*a, **k))
    monkeypatch.setattr(pumice.Weight, "update", lambda *a: packed.append("again") or update(*a))
    model, x = offload(network(), emulator), torch.randn(4, 37)
    with torch.inference_mode():
        model(x), model(x)
    assert packed == ["new"] * 2
    model.requires_grad_(False)[0].bias.requires_grad_()
    for _ in range(2):
        model(x).sum().backward()
    assert packed == ["new"] * 3  # the first layer's input needs no gradient
    model[2].weight.data += 1
    model(x).sum().backward()
    assert packed == ["new"] * 3 + ["again"] * 2


def test_weights_that_train_take_no_room_on_the_device(emulator):
    model = offload(nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), emulator)
    x = torch.randn(16, 64, requires_grad=True)
    model[0](x).sum().backward()
    for_one = emulator.stats.bytes_allocated
    model(x).sum().backward()
    assert emulator.stats.bytes_allocated == for_one
    assert {layer.reason for layer in report(model).layers} == {"weight streamed, as it trains"}
    with torch.no_grad():
        model(x)
    assert emulator.stats.bytes_allocated >= for_one + 6 * 64 * 64 * 2


def test_layers_that_train_keep_the_programs_of_several_lengths(emulator, monkeypatch):
    monkeypatch.setattr("pumice.runtime.context._PROGRAMS", 1)
    model, programs = offload(network(), emulator), []
    for _ in range(2):
        for rows in (16, 32, 48):
            model(torch.randn(rows, 37)).sum().backward()
        programs.append(list(emulator._context._programs.values()))
    assert len(programs[0]) == 3 * 5 and programs[0] == programs[1]


@pytest.mark.parametrize("driver", ["rknpu", "rocket"])
def test_weights_beyond_the_window_are_streamed(driver):
    machine = Machine(driver, window_size=(24 if driver == "rknpu" else 8) << 20)
    with device_on(open_driver(machine, driver, None), machine) as small:
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8)))
        for layer in layers:
            layer.weight.requires_grad_(False)
        model, reference = twins(layers, small)
        x = torch.randn(16, 1024)
        for _ in range(2):
            for each in (model, reference):
                each(x).square().sum().backward()
        assert error(model(x), reference(x)) < 3e-3
        assert_same_gradients(model, reference, 3e-3)
        assert any("device is full" in layer.reason for layer in report(model).layers)
        assert not small.stats.cpu_macs


def test_restore_leaves_no_trace(emulator):
    model, reference = twins(network(), emulator)
    x = torch.randn(4, 37)
    assert list(model.state_dict()) == list(reference.state_dict())
    assert repr(model) == repr(reference)
    with torch.no_grad():
        offload(model, emulator)(x)
    held = emulator.stats.bytes_allocated
    assert torch.equal(restore(model)(x), reference(x))
    assert vars(model[0]).keys() == vars(reference[0]).keys()
    assert emulator.stats.bytes_allocated < held
    assert report(model).device is None


def test_a_graph_outlives_its_model_and_a_named_device_closes_with_it():
    model, x = offload(network(), "emulator"), torch.randn(4, 37, requires_grad=True)
    device, y = model[0].forward.engine.device, model(x)
    del model
    gc.collect()
    y.sum().backward()
    assert x.grad.any()
    del y
    gc.collect()
    with pytest.raises(pumice.DeviceError, match="closed"):
        device.empty(1)


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_a_file]
)
def test_a_copy_is_offloaded_and_has_weights_of_its_own(emulator, duplicate):
    model, x = offload(network(), emulator), torch.randn(4, 37)
    y = model(x)
    other = duplicate(model)
    other[2].weight.data *= 2
    assert torch.equal(other(x), 2 * y) and torch.equal(model(x), y)
    assert all(layer.npu_macs for layer in report(other).layers)


def test_the_report_says_why_a_layer_stays(emulator):
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    hooked = nn.Linear(4, 4)
    hooked.forward, depthwise = abs, nn.Conv2d(2, 2, 1, groups=2)
    parts = [nn.Linear(4, 8), Scaled(4, 4), hooked, depthwise, nn.MultiheadAttention(4, 1)]
    model = offload(nn.ModuleList(parts), emulator).append(nn.Linear(4, 4))
    model[0](torch.randn(3, 4))
    rows = {layer.name: layer for layer in report(model).layers}
    assert (rows["0"].place, rows["0"].npu_macs) == ("NPU", 3 * 4 * 8)
    reasons = {"1": "own", "2": "replaced", "3": "thin", "4.out_proj": "itself", "5": "seen"}
    for name, word in reasons.items():
        assert rows[name].place == "CPU" and word in rows[name].reason
    assert "not a board" in str(report(model)) and hooked.forward is abs
