// What both kinds of GPU have.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <map>
#include <string>

#include "fibers.h"

#define DEVICE inline
#define UNROLL
#define KERNEL(name, Args, threads, blocks)                                                                           \
    void name##_body(const Args& args);                                                                               \
    const auto name##_entry = emulator::kernels[#name] = {                                                            \
        [](const void* args) { name##_body(*static_cast<const Args*>(args)), check_thread_at_exit(); }, sizeof(Args), \
        threads};                                                                                                     \
    void name##_body(const Args& args)

inline uint8_t* shared_memory() { return emulator::block.shared.data(); }

namespace emulator {

struct Kernel {
    void (*entry)(const void*);
    size_t args_bytes;
    unsigned threads;
};

static std::map<std::string, Kernel> kernels;

inline float f16_value(uint16_t bits) {
    static const auto values = [] {
        std::vector<float> all(1 << 16);
        for (size_t i = 0; i < all.size(); i++) all[i] = std::bit_cast<_Float16>(uint16_t(i));
        return all;
    }();
    return values[bits];
}

template <class T>
struct Shuffle {
    T value, result;
    int from_lane;

    static void execute(Shuffle** lanes) {
        for (int i = 0; i < LANES; i++) lanes[i]->result = lanes[lanes[i]->from_lane]->value;
    }
};

template <class T>
T shuffle(T value, int from_lane) {
    if (from_lane < 0 || from_lane >= LANES) block.fail("a shuffle from a lane that doesn't exist");
    Shuffle<T> operands = {value, value, from_lane};
    with_whole_warp<Shuffle<T>::execute>(operands);
    return operands.result;
}

}  // namespace emulator
