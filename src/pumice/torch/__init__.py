"""PyTorch models on the NPU, forward and backward: `model = pumice.torch.offload(model)`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("pumice.torch needs PyTorch. Run: pip install torch", name="torch")

from pumice.torch.install import offload, restore
from pumice.torch.summary import Report, report

__all__ = ["Report", "offload", "report", "restore"]
