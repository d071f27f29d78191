// The kernels for one kind of GPU, and the function that Rust calls, which the build names `ENTRY`.
//
// The folder for that GPU here stands in for its compiler and its hardware.

#include <xmmintrin.h>

#include "device.h"

// Both kinds are in one program, with the same names.
namespace {
#include "all.cpp"
}  // namespace

// Returns what went wrong, or null. `backwards` reverses the order of blocks, of warps and of lanes.
extern "C" const char* ENTRY(const char* name, const unsigned (&grid)[3], size_t shared_bytes, const void* args,
                             size_t args_bytes, bool backwards) {
    const auto found = emulator::kernels.find(name);
    if (found == emulator::kernels.end()) return "there is no such kernel";
    const emulator::Kernel& kernel = found->second;
    if (args_bytes != kernel.args_bytes) return "its arguments have another size in Rust";

    std::vector<std::max_align_t> aligned(args_bytes / sizeof(std::max_align_t) + 1);
    std::memcpy(aligned.data(), args, args_bytes);
    gridDim = {grid[0], grid[1], grid[2]}, blockDim = {kernel.threads, 1, 1};
    constexpr unsigned FLUSH_RESULTS_AND_OPERANDS = 0x8040;
    const unsigned usual_mode = _mm_getcsr();
    if (FLUSHES_SUBNORMALS) _mm_setcsr(usual_mode | FLUSH_RESULTS_AND_OPERANDS);
    const char* fault = nullptr;
    const size_t blocks = size_t(grid[0]) * grid[1] * grid[2];
    for (size_t turn = 0; turn < blocks && !fault; turn++) {
        const size_t index = backwards ? blocks - 1 - turn : turn;
        blockIdx = {unsigned(index % grid[0]), unsigned(index / grid[0] % grid[1]),
                    unsigned(index / grid[0] / grid[1])};
        fault = emulator::block.run(kernel.entry, aligned.data(), shared_bytes, backwards);
    }
    _mm_setcsr(usual_mode);
    return fault;
}
