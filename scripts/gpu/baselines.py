"""What the card can do without tallow: its memory's bandwidth, and the products of cuBLAS and PyTorch."""

import ctypes
import importlib.util
import time
from collections.abc import Callable
from typing import Any

REPEATS = 20
GROUP = 128


def call(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise RuntimeError(f"{name} gave error {status}")


def gpu_count() -> int:
    count = ctypes.c_int()
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def bandwidth() -> float:
    """The bytes read and written in a second of copying within the card."""
    size = ctypes.c_size_t(1 << 30)
    context, source, target = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    for buffer in source, target:
        call("cuMemAlloc_v2", ctypes.byref(buffer), size)

    def copy() -> float:
        start = time.perf_counter()
        for _ in range(REPEATS):
            call("cuMemcpyDtoD_v2", target, source, size)
        call("cuCtxSynchronize")
        return (time.perf_counter() - start) / REPEATS

    seconds = min(copy(), copy())
    for buffer in source, target:
        call("cuMemFree_v2", buffer)
    return 2 * size.value / seconds


def products(outputs: int, inputs: int, copies: int, row_counts: list[int]) -> list[dict[str, Any]]:
    """Timings in the form that tallow's have. There are none without PyTorch, through which cuBLAS is called too."""
    if importlib.util.find_spec("torch") is None:
        print("  (PyTorch is not installed, so there is nothing to compare with)")
        return []
    import torch

    def floats(*shape: int) -> Any:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def packed() -> Any:
        codes = torch.randint(256, (outputs, inputs // 2), device="cuda", dtype=torch.uint8)
        return torch.ops.aten._convert_weight_to_int4pack(codes, 8), floats(inputs // GROUP, outputs, 2)

    def int4(x: Any, weights: Any) -> Any:
        return torch.ops.aten._weight_int4pack_mm(x, weights[0], GROUP, weights[1])

    def seconds(multiply: Callable[[Any, Any], Any], x: Any, matrices: list[Any]) -> float:
        """As one graph, since that is how tallow's are timed."""
        multiply(x, matrices[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for matrix in matrices:
                multiply(x, matrix)
        graph.replay()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(REPEATS):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / REPEATS / len(matrices)

    peers = [
        ("cuBLAS bf16", torch.nn.functional.linear, [floats(outputs, inputs) for _ in range(copies)], 2),
        ("PyTorch int4", int4, [packed() for _ in range(copies)], 0.5 + 4 / GROUP),
    ]
    timings = [
        {"what": what, "seconds": seconds(multiply, floats(rows, inputs), matrices), "bytes": outputs * inputs * size}
        for what, multiply, matrices, size in peers
        for rows in row_counts
    ]
    del peers
    torch.cuda.empty_cache()
    return timings
