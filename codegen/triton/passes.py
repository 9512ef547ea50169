"""Analyses that move work between passes, for the schedules that loop."""

from codegen.kernel.analysis import Analysis
from codegen.kernel.ir import Kernel


class SplitScanAnalysis(Analysis):
    """A running sum waits for a pass that finds the total of each split."""

    TAKE_A_PASS = ("reduce", "scan")


class OnlineAnalysis(Analysis):
    """An analysis in which `sum(exp(x - amax(x)))` is ready after the same pass as `amax(x)`."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.online: dict[int, int] = {}
        """For each such maximum, its sum."""
        for position, instr in enumerate(kernel.body):
            depth = max((self.depth[arg] for arg in instr.args), default=0)
            if instr.op == "reduce":
                peak = self._peak_of(position)
                if peak is None or peak in self.online:
                    depth += 1
                else:
                    self.online[peak] = position
            self.depth[position] = depth

    def _peak_of(self, position: int) -> int | None:
        body = self.kernel.body
        total = body[position]
        power = body[total.args[0]]
        if total.attr != "sum" or power.op != "exp" or body[power.args[0]].op != "sub":
            return None
        value, peak = body[power.args[0]].args
        matches = (body[peak].op, body[peak].attr, body[peak].args) == ("reduce", "amax", (value,))
        return peak if matches else None
