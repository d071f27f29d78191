// The kernels by name, and the one function that Rust calls.
#pragma once

#include <cstddef>
#include <map>
#include <string>

#include "fibers.h"

namespace emulator {

struct Kernel {
    void (*entry)(const void*);
    size_t args_bytes;
    unsigned threads;
};

inline std::map<std::string, Kernel> kernels;

}  // namespace emulator

// Returns what went wrong, or null. `backwards` reverses the order of blocks, of warps and of lanes.
extern "C" const char* tallow_emulate(const char* name, const unsigned (&grid)[3], size_t shared_bytes,
                                      const void* args, size_t args_bytes, bool backwards) {
    const auto found = emulator::kernels.find(name);
    if (found == emulator::kernels.end()) return "there is no such kernel";
    const emulator::Kernel& kernel = found->second;
    if (args_bytes != kernel.args_bytes) return "its arguments have another size in Rust";

    std::vector<std::max_align_t> aligned(args_bytes / sizeof(std::max_align_t) + 1);
    std::memcpy(aligned.data(), args, args_bytes);
    gridDim = {grid[0], grid[1], grid[2]}, blockDim = {kernel.threads, 1, 1};
    const size_t blocks = size_t(grid[0]) * grid[1] * grid[2];
    for (size_t turn = 0; turn < blocks; turn++) {
        const size_t index = backwards ? blocks - 1 - turn : turn;
        blockIdx = {unsigned(index % grid[0]), unsigned(index / grid[0] % grid[1]),
                    unsigned(index / grid[0] / grid[1])};
        if (const char* fault = emulator::block.run(kernel.entry, aligned.data(), shared_bytes, backwards)) {
            return fault;
        }
    }
    return nullptr;
}
