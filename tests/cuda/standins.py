"""Stand-ins for NVIDIA's libraries, on which the CUDA builds of PyTorch and ONNX Runtime load.

    python -m tests.cuda.standins FOLDER
    LD_LIBRARY_PATH=FOLDER pytest ...

They show two devices, whose memory is the host's. Allocations and copies work, and every call can
be logged. No kernel runs, so results and timings mean nothing. What the calls do is in
standins.c. It takes Linux, gcc and binutils, and builds for the CUDA 12 or 13 that each one needs.
"""

import contextlib
import ctypes
import importlib.util
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

CORE = "libstandins.so"
_CUDA, _CUDNN = "libcuda.so.1", "libcudnn.so.9"
_NVIDIA = re.compile(r"lib(cu|nv|nccl)")
# The library that has a function whose symbol names none.
_BY_PREFIX = {
    "cusparseLt": "libcusparseLt.so.0",
    "cuFile": "libcufile.so.0",
    "nccl": "libnccl.so.2",
    "nvshmem": "libnvshmem_host.so.3",
    "cu[A-Z]": _CUDA,
}
# PyTorch does not import these, but a launcher of Triton's kernels looks them up.
_DRIVER = """cuInit cuDriverGetVersion cuDeviceGet cuDeviceGetAttribute cuDevicePrimaryCtxRetain
    cuCtxGetCurrent cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuModuleLoadData cuModuleUnload
    cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel cuGetErrorString"""
_COMPILER = ("gcc", "-std=gnu17", "-w", "-shared", "-fPIC", "-xc", "-")
_ARGUMENTS = "abcdefghijklmnop"
# The calls that put work on a stream, and where each has that stream among its arguments.
_WORK = {
    r"(__)?cudaLaunch(Cooperative)?Kernel": "h",
    r"cudaLaunchKernelExC": "((long*)a)[4]",
    r"cuLaunch(Cooperative)?Kernel": "i",
    r"cudaMemcpyAsync": "e",
    r"cudaMemsetAsync": "d",
    r"cudaMemcpy2DAsync": "h",
    r"cudaMemset2DAsync": "f",
    r"cublasLtMatmul": "p",
    r"cublas(?!Lt)\w*(gem[mv]|Gemm|geam|dot|Dot)\w*": "*(long*)a",
    r"cudnn(?!Get|Find)\w+(Forward|Backward)\w*": "*(long*)a",
    r"cudnn(AddTensor|ReduceTensor|BackendExecute|CTCLoss\w*)": "*(long*)a",
}
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # As in cudaMemcpyKind.


class Call(NamedTuple):
    name: str
    device: int  # The calling thread's current device.
    stream: int | None  # The stream that the call puts work on, if any.
    size: int  # The bytes of a copy or an allocation.
    direction: int  # A copy's direction.
    # A kernel's name, "pinned" for a copy from such memory, "tf32" or "float32" for a float32
    # product, and for cuDNN the type, the engine's notes and the heuristic.
    detail: str


class Memory(NamedTuple):
    """Bytes that have been allocated and not freed."""

    device: int
    pinned: int


def are_loaded():
    return sys.platform == "linux" and CORE in Path("/proc/self/maps").read_text()


def _variable(name):
    return ctypes.c_long.in_dll(ctypes.CDLL(CORE), name)


@contextlib.contextmanager
def no_memory_until_a_free():
    _variable("full").value = 1
    try:
        yield
    finally:
        _variable("full").value = 0


def memory():
    return Memory(_variable("device_bytes").value, _variable("pinned_bytes").value)


def launches(calls):
    """All work on the device: kernels, calls of cuBLAS and cuDNN, memsets and copies within it."""
    work = (call for call in calls if call.stream is not None)
    return [call for call in work if call.name != "cudaMemcpyAsync" or call.direction == ON_DEVICE]


def kernels(calls):
    """The launches of a kernel by name, without those that cuBLAS and cuDNN would make."""
    return [call for call in launches(calls) if "Launch" in call.name]


@contextlib.contextmanager
def logged():
    """Gives a list that has the calls of every thread, once the block is left."""
    calls, descriptor = [], _variable("log_file")
    with tempfile.TemporaryFile("a+") as log:
        descriptor.value = log.fileno()
        try:
            yield calls
        finally:
            descriptor.value = 0
        log.seek(0)
        for line in log:
            name, *numbers, detail = line[:-1].split(" ", 5)
            device, stream, size, direction = map(int, numbers)
            calls.append(
                Call(name, device, None if stream < 0 else stream, size, direction, detail)
            )


def _binaries():
    for package, pattern in (("torch", "lib/*.so"), ("onnxruntime", "capi/*_cuda.so")):
        yield from Path(importlib.util.find_spec(package).origin).parent.glob(pattern)


def _wanted():
    """The functions that PyTorch and ONNX Runtime import, by library."""
    wanted = defaultdict(set)
    wanted[_CUDA].update((name, _CUDA) for name in _DRIVER.split())
    for binary in _binaries():
        needed = re.findall(r"NEEDED.*\[(.*)\]", _output("readelf", "-d", binary))
        wanted.update({name: wanted[name] for name in needed if _NVIDIA.match(name)})
        for name, version in re.findall(r" U (\w+)@?(\S*)", _output("nm", "-D", "-u", binary)):
            homes = (home for prefix, home in _BY_PREFIX.items() if re.match(prefix, name))
            if home := version if _NVIDIA.match(version) else next(homes, None):
                wanted[home].add((name, version or home))
        if "onnxruntime" in binary.name:  # It looks up cuDNN's functions, and the driver's.
            for name in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w+)(?=\0)", binary.read_bytes()):
                home = _CUDNN if name.startswith(b"cudnn") else _CUDA
                wanted[home].add((name.decode(), home))
    return wanted


def _definition(name, fakes):
    stream = next((place for calls, place in _WORK.items() if re.fullmatch(calls, name)), "-1L")
    size = "b" if name in ("cudaMalloc", "cudaMallocHost", "cudaHostAlloc") else "c"
    result = f"fake_{name}({', '.join(_ARGUMENTS)})" if f"fake_{name}" in fakes else "0"
    return f"""long fake_{name}(); long {name}({", ".join(f"long {x}" for x in _ARGUMENTS)}) {{
        long result = {result}; record("{name}", {stream}, {size}, (int)d); return result; }}
    """


def _output(*command, given=None):
    return subprocess.check_output(command, input=given, text=True)


def build(folder, without=None):
    """`without` names a function to leave out, as in a broken installation."""
    folder.mkdir(parents=True, exist_ok=True)

    def compile_(library, source, *flags):
        target = ["-o", folder / library, f"-Wl,-soname,{library}"]
        _output(*_COMPILER, *target, *flags, given=source)

    compile_(CORE, Path(__file__).with_suffix(".c").read_text())
    fakes = set(_output("nm", "-D", "--defined-only", folder / CORE).split())
    for library, symbols in _wanted().items():
        versions = folder / "versions.map"
        versions.write_text(f"{min((v for _, v in symbols), default=library)} {{ global: *; }};")
        names = sorted({name for name, _ in symbols} - {without})
        source = "void record();" + "".join(_definition(name, fakes) for name in names)
        compile_(library, source, f"-Wl,--version-script={versions}", f"-L{folder}", "-lstandins")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
