"""Stand-ins for NVIDIA's libraries, on which the CUDA builds of PyTorch and ONNX Runtime load.

    python -m tests.cuda.standins FOLDER
    LD_LIBRARY_PATH=FOLDER pytest ...

They show two devices, whose memory is the host's. Allocations and copies work, and every call can
be logged. No kernel runs, so results and timings mean nothing. It takes Linux, gcc and binutils,
and builds for CUDA 13.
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
_CUDNN = "libcudnn.so.9"
_NVIDIA = re.compile(r"lib(cu|nv|nccl)")
# The library that has a function whose symbol names none.
_BY_PREFIX = {
    "cusparseLt": "libcusparseLt.so.0",
    "cuFile": "libcufile.so.0",
    "nccl": "libnccl.so.2",
    "nvshmem": "libnvshmem_host.so.3",
    "cu[A-Z]": "libcuda.so.1",
}
# Memory starts as zeros. While it is `full`, the answer is cudaErrorMemoryAllocation.
_ALLOCATE = """if (full) return 2;
    long start = (long)calloc(b + 1024, 1), aligned = (start + 512) & -512L;
    ((long*)aligned)[-1] = start; *(long*)a = aligned;"""
_HANDLES = """cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority
    cudaEventCreate cudaEventCreateWithFlags cublasCreate_v2 cublasLtCreate cudnnCreate"""
# C over the arguments a to j. Any other function only reports success.
_BODIES = {
    **dict.fromkeys(_HANDLES.split(), "*(void**)a = calloc(8, 8);"),
    **dict.fromkeys(["cudaMalloc", "cudaMallocHost", "cudaHostAlloc"], _ALLOCATE),
    **dict.fromkeys(["cudaFree", "cudaFreeHost"], "full = 0; if (a) free(((void**)a)[-1]);"),
    **dict.fromkeys(["cudaMemcpy", "cudaMemcpyAsync"], "memmove((void*)a, (void*)b, c);"),
    **dict.fromkeys(["cudaMemset", "cudaMemsetAsync"], "memset((void*)a, b, c);"),
    **dict.fromkeys(["cudaMemGetInfo", "cuMemGetInfo_v2"], "*(long*)a = *(long*)b = 1L << 33;"),
    **dict.fromkeys(["cudaRuntimeGetVersion", "cudaDriverGetVersion"], "*(int*)a = 13000;"),
    **dict.fromkeys(["cudaGetErrorString", "cudaGetErrorName"], 'return (long)"stand-in";'),
    **dict.fromkeys(["cudaStreamIsCapturing", "cudaStreamGetCaptureInfo"], "*(int*)b = 0;"),
    **dict.fromkeys(["cublasSetStream_v2", "cudnnSetStream"], "*(long*)a = b;"),
    "cublasLtMatmulAlgoGetHeuristic": "*(int*)j = 1; memset((void*)i, 0, 96);",
    "cublasGetMathMode": "*(int*)b = 0;",
    "cudaGetDeviceCount": "*(int*)a = 2;",
    "cudaGetDevice": "*(int*)a = device;",
    "cudaSetDevice": "device = a;",
    # The offsets are those of cudaDeviceProp: 8 GiB, warps of 32, compute capability 8.0.
    "cudaGetDeviceProperties": """int* p = (int*)a; memset(p, 0, 900);
        for (int i = 76; i < 200; i++) p[i] = 1024;
        strcpy((char*)a, "stand-in"); *(long*)(a + 288) = 1L << 33; *(long*)(a + 296) = 49152;
        p[77] = 32; p[84] = 1 << 30; p[85] = p[86] = 65535; p[90] = 8; p[91] = 0;""",
    "cudaDeviceGetAttribute": "*(int*)a = (int)b == 75 ? 8 : (int)b == 76 ? 0 : 1024;",
    "cudaDeviceGetStreamPriorityRange": "*(int*)a = 0; *(int*)b = -1;",
    "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags": "*(int*)a = 1;",
    "cudaLaunchHostFunc": "((void (*)(long))b)(c);",
    "cudnnGetVersion": "return 99900;",
    "cudnnGetProperty": "*(int*)b = (int)a ? 99 : 9;",
    "cudnnGetCudartVersion": "return 13000;",
    "cudnnBackendCreateDescriptor": "*(void**)b = calloc(8, 8);",
    # One engine, with nothing to tune. 3 and 23 are int64 and int32, and 202 lists the engines.
    "cudnnBackendGetAttribute": """if (e) *(long*)e = (int)c == 3 || (int)b == 202;
        if (f && d && (int)c == 3) *(long*)f = 0;
        if (f && d && (int)c == 23) *(int*)f = 0;""",
    "cuDevicePrimaryCtxGetState": "*(int*)c = 1;",
    "cuCtxGetCurrent": "*(long*)a = 1;",
    "__cudaPushCallConfiguration": "pushed = f;",
    "__cudaPopCallConfiguration": "*(long*)d = pushed;",
    "__cudaRegisterFatBinary": "return (long)malloc(8);",
}
# The calls that put work on a stream, and where each has that stream.
_WORK = {
    r"(__)?cudaLaunchKernel": "h",
    r"cudaLaunchKernelExC": "((long*)a)[4]",
    r"cudaMemcpyAsync": "e",
    r"cudaMemsetAsync": "d",
    r"cudaMemcpy2DAsync": "h",
    r"cublas(?!Lt)\w*(gemm|Gemm|geam)\w*": "*(long*)a",
    r"cudnn(Convolution|Pooling|RNN|Softmax)(Forward|BackwardData)": "*(long*)a",
    r"cudnn(AddTensor|ReduceTensor|BackendExecute)": "*(long*)a",
}
_HEADER = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
extern __thread int device;
extern __thread long pushed;
extern int log_file, full;
"""
_STATE = "__thread int device; __thread long pushed; int log_file, full;"
TO_DEVICE, TO_HOST = 1, 2  # As in cudaMemcpyKind.


class Call(NamedTuple):
    name: str
    device: int  # The calling thread's current one.
    stream: int | None  # The one that it puts work on, if it does.
    size: int  # Of a copy or an allocation.
    direction: int  # Of a copy.


def are_loaded():
    return sys.platform == "linux" and CORE in Path("/proc/self/maps").read_text()


def _variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(CORE), name)


def refuse_allocations_until_a_free():
    _variable("full").value = 1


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
        for name, *numbers in map(str.split, log):
            device, stream, size, direction = map(int, numbers)
            calls.append(Call(name, device, None if stream < 0 else stream, size, direction))


def _binaries():
    for package, pattern in (("torch", "lib/*.so"), ("onnxruntime", "capi/*_cuda.so")):
        yield from Path(importlib.util.find_spec(package).origin).parent.glob(pattern)


def _wanted():
    """The functions that PyTorch and ONNX Runtime import, by library."""
    wanted = defaultdict(set)
    for binary in _binaries():
        needed = re.findall(r"NEEDED.*\[(.*)\]", _output("readelf", "-d", binary))
        wanted.update({name: wanted[name] for name in needed if _NVIDIA.match(name)})
        for name, version in re.findall(r" U (\w+)@?(\S*)", _output("nm", "-D", "-u", binary)):
            homes = (home for prefix, home in _BY_PREFIX.items() if re.match(prefix, name))
            if home := version if _NVIDIA.match(version) else next(homes, None):
                wanted[home].add((name, version or home))
        if "onnxruntime" in binary.name:  # It looks cuDNN's functions up by name.
            names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", binary.read_bytes())
            wanted[_CUDNN].update((name.decode(), _CUDNN) for name in names)
    return wanted


def _definition(name):
    stream = next((place for calls, place in _WORK.items() if re.fullmatch(calls, name)), "-1L")
    fields = f"device, {stream}, {'b' if name == 'cudaMalloc' else 'c'}, (int)d"
    log = f'if (log_file) dprintf(log_file, "{name} %d %ld %ld %d\\n", {fields});'
    arguments = ", ".join(f"long {letter}" for letter in "abcdefghij")
    return f"long {name}({arguments}) {{ {log} {_BODIES.get(name, '')} return 0; }}\n"


def _output(*command, given=None):
    return subprocess.check_output(command, input=given, text=True)


def build(folder, without=None):
    """`without` names a function to leave out, as in a broken installation."""
    folder.mkdir(parents=True, exist_ok=True)

    def compile_(library, source, *flags):
        target = ["-o", folder / library, f"-Wl,-soname,{library}"]
        _output("gcc", "-w", "-shared", "-fPIC", "-xc", "-", *target, *flags, given=source)

    compile_(CORE, _STATE)
    for library, symbols in _wanted().items():
        versions = folder / "versions.map"
        versions.write_text(f"{min((v for _, v in symbols), default=library)} {{ global: *; }};")
        source = _HEADER + "".join(
            map(_definition, sorted({name for name, _ in symbols} - {without}))
        )
        compile_(library, source, f"-Wl,--version-script={versions}", f"-L{folder}", "-lstandins")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
