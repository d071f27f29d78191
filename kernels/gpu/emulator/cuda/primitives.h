// What CUDA and `../../cuda/primitives.h` give a kernel, for the CPU.
#pragma once

#define GLOBAL
#define SHARED
#define THREAD
#define CONSTANT constexpr

constexpr bool COPIES_AHEAD = true, HAS_MANY_REGISTERS = true, BARRIERS_PASS_FENCES_ON = true;
constexpr bool HAS_WARPGROUPS = true, FLUSHES_SUBNORMALS = false;

struct alignas(8) uint2 {
    uint32_t x, y;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

struct alignas(16) float4 {
    float x, y, z, w;
};

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline float quick_exp2(float x) { return std::exp2(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) {
        result |= ((uint64_t(high) << 32 | low) >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
    }
    return result;
}

template <class T>
T __ldg(const T* address) {
    return *address;
}

template <class T>
void publish(T* to, T value) {
    *to = value;
}

template <class T>
T read_published(const T* address) {
    return *address;
}

inline int atomicAdd(int* address, int amount) { return (*address += amount) - amount; }
inline int atomicAdd_block(int* address, int amount) { return atomicAdd(address, amount); }
inline void __threadfence() {}
inline void __syncthreads() { emulator::block.pause(emulator::Fiber::AtBarrier); }

namespace instructions {

using namespace emulator;

inline void require_alignment(const void* address, size_t bytes) {
    if (reinterpret_cast<uintptr_t>(address) % bytes != 0) block.fail("a misaligned address");
}

inline float bf16_value(uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); }

inline uint32_t round_to_bf16(float x) {
    const uint32_t bits = __float_as_uint(x);
    return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <bool TRANSPOSED>
struct LoadMatrices {
    uint32_t* to;
    const uint16_t* row;

    static void execute(LoadMatrices** lanes) {
        for (int lane = 0; lane < LANES; lane++) {
            for (int matrix = 0; matrix < 4; matrix++) {
                const auto element = [&](int column) -> uint32_t {
                    return TRANSPOSED ? lanes[8 * matrix + column]->row[lane / 4]
                                      : lanes[8 * matrix + lane / 4]->row[column];
                };
                lanes[lane]->to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
            }
        }
    }

    static void load(uint32_t* to, const void* row) {
        require_alignment(row, 16);
        LoadMatrices operands = {to, static_cast<const uint16_t*>(row)};
        with_whole_warp<execute>(operands);
    }
};

template <float VALUE(uint16_t)>
struct Mma {
    float* c;
    const uint32_t* a;
    uint32_t b[2];

    static void execute(Mma** lanes) {
        float a[16][16], b[16][8], c[16][8] = {};
        for (int lane = 0; lane < LANES; lane++) {
            const int g = lane / 4, t = lane % 4 * 2;
            for (int i = 0; i < 8; i++) {
                a[g + i / 2 % 2 * 8][t + i % 2 + i / 4 * 8] = VALUE(lanes[lane]->a[i / 2] >> i % 2 * 16);
            }
            for (int i = 0; i < 4; i++) b[t + i % 2 + i / 2 * 8][g] = VALUE(lanes[lane]->b[i / 2] >> i % 2 * 16);
        }
        for (int row = 0; row < 16; row++) {
            for (int k = 0; k < 16; k++) {
                for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
            }
        }
        for (int lane = 0; lane < LANES; lane++) {
            for (int i = 0; i < 4; i++) lanes[lane]->c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        }
    }

    [[gnu::noinline]] static void multiply(Mma operands) { with_whole_warp<execute>(operands); }
};

// As eight products of the older kind, with `b` read as its descriptor says.
template <float VALUE(uint16_t), bool BY_ROWS>
void finish_product(const StartedProduct& product) {
    if (product.b >> 62 != 1) block.fail("an operand without the 128-byte swizzle");
    const uint32_t start = (product.b & 0x3fff) * 16, stride = (product.b >> 32 & 0x3fff) * 16;
    const auto element = [&](int row, int column) -> uint32_t {
        const int line = BY_ROWS ? row : column, along = BY_ROWS ? column : row;
        const uint32_t address = start + line / 8 * stride + line % 8 * 128 + along * 2;
        return *reinterpret_cast<const uint16_t*>(&block.shared.at(address ^ (address >> 3 & 0x70)));
    };
    const int g = threadIdx.x % LANES / 4, t = threadIdx.x % 4 * 2;
    for (int octet = 0; octet < 8; octet++) {
        const auto pair = [&](int row) { return element(row, 8 * octet + g) | element(row + 1, 8 * octet + g) << 16; };
        Mma<VALUE>::multiply({product.c[octet], product.a, {pair(t), pair(t + 8)}});
    }
}

// A product takes its operands only when it is awaited, so changing them too early shows.
template <float VALUE(uint16_t), bool BY_ROWS>
[[gnu::noinline]] void start_product(float (*c)[4], const uint32_t* a, uint64_t b) {
    block.current->products.push_back({finish_product<VALUE, BY_ROWS>, c, a, b, block.current->committed_products});
}

}  // namespace instructions

inline void await_previous_kernel() { emulator::block.current->has_awaited_previous_kernel = true; }

inline void check_thread_at_exit() {
    if (emulator::block.current->has_awaited_previous_kernel) return;
    emulator::block.fail("a thread left without awaiting the kernel before");
}

using emulator::shuffle;

// Reads, so that a bad address shows.
inline void prefetch_to_l2(const void* address) { (void)*static_cast<const volatile char*>(address); }

template <int WORDS>
void load_once(uint32_t (&to)[WORDS], const void* from) {
    instructions::require_alignment(from, sizeof to);
    std::memcpy(to, from, sizeof to);
}

// A copy poisons its target when it starts and lands only when awaited, so reading too early shows, and so does
// starting while another thread still reads.
inline void copy_async(void* to, const void* from, bool present = true) {
    static constexpr uint4 ZEROS = {};
    instructions::require_alignment(to, 16);
    instructions::require_alignment(from, 16);
    std::memset(to, emulator::POISON, 16);
    emulator::Fiber& fiber = *emulator::block.current;
    fiber.copies.push_back({to, present ? from : &ZEROS, fiber.committed_groups});
}

inline void commit_copies() { emulator::block.current->committed_groups++; }

template <int PENDING>
void await_copies() {
    emulator::Fiber& fiber = *emulator::block.current;
    std::erase_if(fiber.copies, [&](const emulator::Copy& copy) {
        const bool is_due = copy.group < fiber.committed_groups - PENDING;
        if (is_due) std::memcpy(copy.to, copy.from, 16);
        return is_due;
    });
}

inline void load_matrices(uint32_t (&to)[4], const void* row) { instructions::LoadMatrices<false>::load(to, row); }
inline void load_matrices_transposed(uint32_t (&to)[4], const void* row) {
    instructions::LoadMatrices<true>::load(to, row);
}

inline void mma_f16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    instructions::Mma<emulator::f16_value>::multiply({c, a, {b0, b1}});
}

inline void mma_bf16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    instructions::Mma<instructions::bf16_value>::multiply({c, a, {b0, b1}});
}

inline uint32_t pack_bf16(float low, float high) {
    return instructions::round_to_bf16(low) | instructions::round_to_bf16(high) << 16;
}

inline uint32_t pack_f16(float low, float high) {
    const auto round = [](float x) -> uint32_t {
        return std::bit_cast<uint16_t>(_Float16(std::clamp(x, -65504.0f, 65504.0f)));
    };
    return round(low) | round(high) << 16;
}

inline uint32_t fma_bf16(uint32_t a, uint32_t b, uint32_t c) {
    using instructions::bf16_value;
    const auto half = [&](int shift) {
        return bf16_value(a >> shift) * bf16_value(b >> shift) + bf16_value(c >> shift);
    };
    return pack_bf16(half(0), half(16));
}

inline uint32_t mask_and_set(uint32_t a, uint32_t mask, uint32_t bits) { return (a & mask) | bits; }

inline uint32_t shared_address(const void* pointer) { return static_cast<const uint8_t*>(pointer) - shared_memory(); }

template <bool BY_ROWS = false>
void start_product_f16(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    instructions::start_product<emulator::f16_value, BY_ROWS>(c, a, b);
}

inline void start_product_bf16(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    instructions::start_product<instructions::bf16_value, false>(c, a, b);
}

inline void pin(float&) {}
inline void pin(uint32_t&) {}
inline void begin_products() {}
inline void commit_products() { emulator::block.current->committed_products++; }
inline void show_to_products() {}

template <int PENDING>
void await_products() {
    emulator::Fiber& fiber = *emulator::block.current;
    std::erase_if(fiber.products, [&](const emulator::StartedProduct& product) {
        const bool is_due = product.group < fiber.committed_products - PENDING;
        if (is_due) product.finish(product);
        return is_due;
    });
}
