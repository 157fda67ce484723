"""The exceptions that pumice raises, beside `TypeError` and `ValueError` for wrong arguments."""


class PumiceError(Exception):
    """The base of every error of pumice's own."""


class DeviceError(PumiceError):
    """The device can't be opened or used, or a job on it failed."""


class NoDeviceError(DeviceError):
    """The machine shows no NPU, or none under the driver that was asked for."""


class OutOfMemoryError(DeviceError):
    """The device's address window or the machine's memory is exhausted."""


class FaultError(DeviceError):
    """A job or a cache sync failed in the kernel, which may not happen again."""

    _ADVICE = ". The call's results are lost. Run `pumice doctor`"

    def __init__(self, cause: str) -> None:
        """A copy is made from the whole message, so `cause` may be that."""
        self.cause = cause.removesuffix(self._ADVICE)
        super().__init__(self.cause + self._ADVICE)


class BusyError(DeviceError):
    """Another program keeps the NPU's lock."""


class HazardError(PumiceError):
    """A register program would hang a board or give a wrong result on it."""


class EmulatorError(PumiceError):
    """The emulator caught what a board would do silently, or met what it doesn't model."""


class PlacementError(PumiceError):
    """An operation can't run where it was asked to."""


class RangeError(PumiceError):
    """A value that the NPU holds in fp16 is too large or too small for it."""


class TraceError(PumiceError):
    """A trace file is malformed or too large."""


class PackError(PumiceError):
    """A pack file is damaged, too new, or can't be written."""


class ModelError(PumiceError):
    """A model can't be loaded or can't answer."""


class ContextOverflowError(ModelError):
    """A prompt is longer than the model's context."""
