"""Our bindings against the vendors' own headers, which Triton ships."""

import ctypes
import re
from pathlib import Path

import pytest
import triton

from vllm_kv_offload_plugin.handlers.cuda import driver

from ..gpu.simulated_driver import RELEASES
from ..gpu.simulated_gpu import SimulatedGpu

_BACKENDS = Path(triton.__file__).parent / "backends"
NVIDIA = (_BACKENDS / "nvidia/include/cuda.h").read_text()
AMD = (_BACKENDS / "amd/include/hip/hip_runtime_api.h").read_text()


def declared_widths(name):
    """The bytes of each argument of the function that the library exports under `name`."""
    if name.startswith("hip"):
        arguments = re.search(rf"^\S.*\b{name}\((.*?)\);", AMD.replace(",\n", ","), re.M)[1]
    else:
        base = name.removesuffix("_v2")
        found = re.findall(rf"^ *CUresult CUDAAPI {base}\(([^;]*)\);", NVIDIA, re.M)
        is_renamed = bool(re.search(rf"#define {base} .*_v2", NVIDIA))
        assert is_renamed or base == name
        # The header renames its first declaration, and keeps the older one at its end.
        arguments = found[-1 if is_renamed and base == name else 0]
    return [
        8 if re.search(r"\*|size_t|[sS]tream(_t)? |[dD]eviceptr", argument) else 4
        for argument in arguments.split(",")
        if argument.strip() not in ("", "void")
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_each_call_has_the_signature_in_its_header(release, mocker):
    bind = mocker.spy(driver.Driver, "_bind")
    SimulatedGpu(release).library.open_driver()._explain(1)
    bound = {name: list(map(ctypes.sizeof, kinds)) for (_, name, *kinds), _ in bind.call_args_list}
    assert len(bound) > 8
    assert bound == {name: declared_widths(name) for name in bound}


@pytest.mark.parametrize(
    ("value", "header", "names"),
    [
        (3, NVIDIA, ["CU_MEMHOSTREGISTER_PORTABLE", "CU_MEMHOSTREGISTER_DEVICEMAP"]),
        (3, AMD, ["hipHostRegisterPortable", "hipHostRegisterMapped"]),
        (1, NVIDIA, ["CU_STREAM_NON_BLOCKING"]),
        (1, AMD, ["hipStreamNonBlocking"]),
        (2, NVIDIA, ["CU_STREAM_CAPTURE_MODE_RELAXED"]),
        (1, NVIDIA, ["CU_MEMCPY_SRC_ACCESS_ORDER_STREAM"]),
        (1, NVIDIA, ["CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_constants_that_the_simulated_driver_asks_for_are_the_headers(value, header, names):
    assert sum(int(re.search(rf"{n} +=? *(0x\w+|\d)", header)[1], 0) for n in names) == value
