"""The registers of one core. Each block has two groups of them, which tasks may use in turn.

A task that skips a register therefore gets the value of its block's task two back.
"""

from pumice.host.types import Precision
from pumice.isa.fields import Block, Register
from pumice.isa.registers import CNA, CORE, DPU, PPU, PPU_RDMA, RDMA
from pumice.isa.task import Enable, Task

# Other projects' short programs run after a reset without writing these, and need these values.
_DPU_AT_RESET = {
    DPU.BS_CFG.offset: DPU.BS_CFG.bs_bypass.mask,
    DPU.BN_CFG.offset: DPU.BN_CFG.bn_bypass.mask,
    DPU.OUT_CVT_SCALE.offset: DPU.OUT_CVT_SCALE.out_cvt_scale.insert(0, 1),
}
_FEED = RDMA.FEATURE_MODE_CFG
_RDMA_AT_RESET = {
    _FEED.offset: _FEED.flying_mode.mask
    | _FEED.burst_len.mask
    | _FEED.in_precision.insert(0, Precision.FLOAT16)
    | _FEED.proc_precision.insert(0, Precision.FLOAT16)
}
_POINTER = DPU.S_POINTER  # every block's has the same fields


class _Groups:
    def __init__(self, enable: Enable, pointer: Register, initial: dict[int, int]) -> None:
        self.enable = int(enable)
        self.pointer = pointer.offset
        self.page = pointer.offset >> 12
        self.groups = (dict(initial), dict(initial))
        self.current = 0
        self.alternates = False

    def point(self, word: int) -> None:
        self.alternates = bool(_POINTER.pointer_pp_en.extract(word))
        if _POINTER.pointer_pp_clear.extract(word):
            self.current = 0
        elif not self.alternates:
            self.current = _POINTER.pointer.extract(word)


class RegisterFile:
    """Starts with no register known, or, if `bypassed`, as other drivers expect after a reset."""

    def __init__(self, *, bypassed: bool) -> None:
        self._blocks: dict[type[Block], _Groups] = {
            CNA: _Groups(Enable.CNA, CNA.S_POINTER, {}),
            CORE: _Groups(Enable.CORE, CORE.S_POINTER, {}),
            DPU: _Groups(Enable.DPU, DPU.S_POINTER, _DPU_AT_RESET if bypassed else {}),
            RDMA: _Groups(Enable.RDMA, RDMA.S_POINTER, _RDMA_AT_RESET if bypassed else {}),
            PPU: _Groups(Enable.PPU, PPU.S_POINTER, {}),
            PPU_RDMA: _Groups(Enable.PPU_RDMA, PPU_RDMA.S_POINTER, {}),
        }
        self.start()

    def start(self) -> None:
        """Both kernels make the CNA's and the MAC array's groups alternate at each start."""
        self._blocks[CNA].alternates = self._blocks[CORE].alternates = True

    def run(self, task: Task) -> Task:
        """Makes a task's writes. Returns it with every known value of the blocks that it starts."""
        current = {}
        for block in self._blocks.values():
            if block.pointer in task.values:
                block.point(task.values[block.pointer])
            current[block.page] = block.groups[block.current]
        for offset, word in task.values.items():
            current[offset >> 12][offset] = word
        values: dict[int, int] = {}
        enable = int(task.enable)
        for block in self._blocks.values():
            if enable & block.enable:
                values |= current[block.page]
                block.current ^= block.alternates
        order = task.order
        if not values.keys() >= task.values.keys():  # some writes go to a block that stays idle
            order = tuple(offset for offset in order if offset in values)
        return Task(task.enable, order, values, task.table_writes)
