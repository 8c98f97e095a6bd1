"""Option objects that choose the kind of device."""

from truestep.accelerators.accelerator import Accelerator
from truestep.accelerators.cpu import CPUAccelerator
from truestep.accelerators.cuda import CUDAAccelerator
from truestep.accelerators.mps import MPSAccelerator
from truestep.utilities.registry import AcceleratorRegistry

__all__ = ["Accelerator", "AcceleratorRegistry", "CPUAccelerator", "CUDAAccelerator", "MPSAccelerator"]

for _kind in (CPUAccelerator, CUDAAccelerator, MPSAccelerator):
    AcceleratorRegistry.register(_kind.name(), _kind)
