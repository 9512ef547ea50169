import os
import subprocess
import sys
from pathlib import Path

import pytest

CROWDED = """
import ctypes, mmap, torch, fuser

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

def reserve(size):
    return libc.mmap(None, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

def leave_one_far_hole(pages):
    wall = reserve(8 << 30)
    while reserve(mmap.PAGESIZE) > wall:
        pass
    libc.munmap(wall + (8 << 30) - pages * mmap.PAGESIZE, pages * mmap.PAGESIZE)

x = torch.rand(40)
for pages, name in enumerate(["exp", "log", "tanh", "erf"], 1):
    with fuser.FusionDefinition() as fd:
        fd.add_output(getattr(fd.ops, name)(fd.define_tensor([-1])))
    fd.compile([x], target="cpu")
    leave_one_far_hole(pages)
    torch.testing.assert_close(fd.execute([x]), [getattr(torch, name)(x)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_a_kernel_loads_when_free_pages_lie_gigabytes_apart():
    """Its code reaches its constants by 32-bit offsets, so they must be mapped together."""
    root, env = Path(__file__).parents[2], os.environ | {"FUSER_TARGET": "auto"}
    subprocess.run([sys.executable, "-c", CROWDED], cwd=root, env=env, check=True)
