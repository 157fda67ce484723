import numpy as np
import pytest
from support import models

import pumice
from pumice.cli import main
from pumice.runtime.selftest.sabotage import break_families


@pytest.mark.parametrize(
    ("broken", "on_npu"),
    [(["matmul.int8"], True), (["matmul.int8", "matmul.int8.rows"], False)],
)
def test_a_model_gives_right_answers_around_broken_families(tmp_path, broken, on_npu):
    folder, ids = models.save_tiny_model(tmp_path), models.random_ids(40)
    expected = models.logits_of(models.transformers_model(folder), ids)
    flags = [f"--break={name}" for name in broken] + [f"--family={name}" for name in broken]
    assert main(["selftest", "--device=emulator", *flags]) == 1

    def run(device):
        with device, pumice.llm.load(folder, device=device) as model:
            error = np.linalg.norm(model.logits(ids) - expected) / np.linalg.norm(expected)
            return error, device.stats

    error, stats = run(pumice.open("emulator+selftest"))
    assert error < 0.1
    assert (stats.cpu_macs == 0) == on_npu

    unwarned = pumice.open("emulator")
    break_families(unwarned._machine, broken)
    assert run(unwarned)[0] > 0.5
