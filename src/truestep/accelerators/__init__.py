"""Option objects that choose the kind of device."""

from truestep.accelerators.accelerator import Accelerator
from truestep.accelerators.cpu import CPUAccelerator
from truestep.accelerators.cuda import CUDAAccelerator
from truestep.accelerators.mps import MPSAccelerator

__all__ = ["Accelerator", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator"]
