"""Each quantised layout, against its makers' own package. A test skips if that is absent.

Of auto-gptq and autoawq only one plain PyTorch file is run, so install them with --no-deps.
"""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from support import models
from support.quantized import awq, compressed, fp8, gptq, quantize, rounded

from pumice.llm.folder import open_folder
from pumice.llm.measure.quality import reference_logits

pytestmark = pytest.mark.slow
torch = pytest.importorskip("torch")
IDS = models.random_ids(12)


def file_of(package, name):
    if not (found := importlib.util.find_spec(package)):
        pytest.skip(f"needs {package}")
    spec = importlib.util.spec_from_file_location(package, Path(found.origin).parent / name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def assert_read_as(folder, expected, tolerance=0):
    checkpoint = open_folder(folder).checkpoint
    assert expected
    for name, values in expected.items():
        assert np.allclose(checkpoint.read(name), values, rtol=tolerance, atol=0)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(("size", "shuffled"), [(32, True), (-1, False)])
def test_what_autogptq_packs(bits, size, shuffled, folder):
    layers = file_of("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")

    def store(weight):
        matrix = rounded(weight, bits, size, False, shuffled)
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.data = torch.tensor(matrix.values()).float()
        layer = layers.QuantLinear(bits, size, *weight.shape[::-1], False)
        layer.pack(linear, *(torch.tensor(x).float() for x in matrix[1:3]), torch.tensor(matrix[3]))
        tensors = {name: each.numpy() for name, each in layer.state_dict().items()}
        return matrix.values(), tensors | {"g_idx": tensors["g_idx"].astype(np.int32)}

    assert_read_as(folder, quantize(folder, (store, gptq(bits, size, False, shuffled)[1])), 1e-6)


def test_what_autoawq_unpacks(folder):
    unpack = file_of("awq", "utils/packing_utils.py").dequantize_gemm
    ours, settings = awq()

    def store(weight):
        tensors = ours(weight)[1]
        codes, zeros, scales = map(torch.tensor, tensors.values())
        return unpack(codes, zeros, scales.float(), 4, 32).T.numpy(), tensors

    assert_read_as(folder, quantize(folder, (store, settings)))


def assert_same_as_transformers(folder):
    expected = models.logits_of(models.transformers_model(folder), IDS)
    assert models.relative_error(reference_logits(open_folder(folder), IDS), expected) < 1e-5


def test_fp8_as_transformers_expands_it(folder):
    store, settings = fp8()
    quantize(folder, (store, settings | {"dequantize": True}))
    assert_same_as_transformers(folder)


@pytest.mark.parametrize(
    "weights",
    [
        {"num_bits": 4, "strategy": "channel"},
        {"num_bits": 8, "strategy": "channel", "symmetric": False},
        {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False},
        {"num_bits": 3, "strategy": "group", "group_size": 32},
        {"num_bits": 8, "strategy": "channel", "form": "int-quantized"},
        {"type": "float", "strategy": "tensor", "form": "float-quantized"},
        {
            "type": "float",
            "strategy": "block",
            "block_structure": [32, 16],
            "form": "float-quantized",
        },
    ],
    ids=str,
)
def test_what_compressed_tensors_saves(weights, tiny, tmp_path):
    package = pytest.importorskip("compressed_tensors")
    weights, model = dict(weights), models.transformers_model(tiny)
    form = weights.pop("form", "pack-quantized")
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = package.quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    package.quantization.apply_quantization_config(model, config)
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        if name.endswith("weight_scale"):
            tensor.data.uniform_(0.6, 1.2).div_(2 ** weights.get("num_bits", 8))
        elif name.endswith("weight_zero_point"):
            tensor.data = torch.randint(-3, 4, tensor.shape) * (not weights.get("symmetric", True))
            tensor.data = tensor.data.to(torch.int8)
    compressor = package.compressors.ModelCompressor.from_pretrained_model(
        model, quantization_format=form
    )
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert open_folder(tmp_path).checkpoint.stored_as
    assert_same_as_transformers(tmp_path)


def test_the_quick_tests_write_what_compressed_tensors_reads(folder):
    pytest.importorskip("compressed_tensors")
    quantize(folder, compressed(4, 32, symmetric=False))
    assert_same_as_transformers(folder)
