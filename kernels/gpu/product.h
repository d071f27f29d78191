// Products of bf16 activations with packed weights.
//
// Weights are a tensor core's left operand and activations its right, so that rows come in eights, not sixteens, and
// unpacked weights serve any number of rows. A strip belongs to one warp, so weights go straight to its registers.
#pragma once

#include "few_rows.h"
#include "tile_sums.h"

// The rows that a block of each kind takes, and its strips.
ABI CONSTANT int FEW_ROWS = 8;
ABI CONSTANT int SOME_ROWS = 32;
ABI CONSTANT int SOME_STRIPS = 8;
ABI CONSTANT int MANY_ROWS = 64;
ABI CONSTANT int MANY_STRIPS = 16;

// The warps of a block for a few rows, and so the most strips that it can have.
ABI CONSTANT int FEW_WARPS = 8;
// The tiles of inputs that are in shared memory at once, on a GPU that `COPIES_AHEAD`. Otherwise there is one.
ABI CONSTANT int PRODUCT_STAGES = 3;
// A tile's inputs in shared memory. The padding puts neighbouring rows in different banks.
ABI CONSTANT int STAGED_INPUTS = TILE_INPUTS + SPAN_INPUTS;

// For a few rows, where all that counts is to keep memory busy. Several warps may take a strip's tiles in turn, so even
// a small matrix fills the device and no sums pass between blocks.
template <Format FORMAT>
DEVICE void multiply_few(const THREAD Product& args) {
    // The tiles that a warp has in registers or on their way there, and how many more it has asked the cache for.
    constexpr int HELD = !HAS_MANY_REGISTERS || bits_of(FORMAT) > 4 ? 1 : 2, AHEAD = 2;
    const THREAD Matrices& weights = args.weights;
    // The shuffle tells the compiler that all lanes agree.
    const int own_warp = shuffle(warp(), 0), step = 1 << args.strip_shift, strips = FEW_WARPS >> args.strip_shift;
    const int first = own_warp & (step - 1), end = weights.strip_tiles;
    const GLOBAL uint8_t* strip = nullptr;
    Tile<FORMAT> tiles[HELD];
    const Job job(args, FEW_ROWS, [&](const THREAD Job& job) {
        strip = job.strip(blockIdx.x * strips + (own_warp >> args.strip_shift));
        UNROLL for (int i = 0; i < HELD; i++) tiles[i].load(weights, strip, min(first + i * step, end - 1));
        UNROLL for (int i = HELD; i < HELD + AHEAD; i++) prefetch_tile(weights, strip, first + i * step);
    });
    if (job.is_idle()) return;

    FewRows<FEW_ROWS> rows(job.row_count(), [&](int row) { return job.x(row); });
    for (int index = first; index < end;) {
        UNROLL for (int i = 0; i < HELD; i++, index += step) {
            if (index >= end) break;
            rows.add(weights, tiles[i], index);
            if (index + HELD * step < end) tiles[i].load(weights, strip, index + HELD * step);
            prefetch_tile(weights, strip, index + (HELD + AHEAD) * step);
        }
    }

    const auto by_warp = [](int warp, int row, int output) {
        return own_shared<float>() + (warp * FEW_ROWS + row) * STRIP_OUTPUTS + output;
    };
    UNROLL for (int i = 0; i < 4; i++) {
        *by_warp(own_warp, fragment_column() + i % 2, fragment_row() + i / 2 * 8) = rows.sum(i);
    }
    __syncthreads();
    job.write<1>(strips, [&](int row, int output) {
        const SHARED float* sums = by_warp(output / STRIP_OUTPUTS * step, row, output % STRIP_OUTPUTS);
        float total = 0;
        UNROLL for (int i = 0; i < FEW_WARPS; i++) total += i < step ? sums[i * FEW_ROWS * STRIP_OUTPUTS] : 0;
        return total;
    });
}

// For more rows. Activations come through a pipeline in shared memory, and each warp has two strips.
template <Format FORMAT, int ROWS, int STRIPS>
DEVICE void multiply_tiled(const THREAD Product& args) {
    constexpr int THREADS = STRIPS / 2 * WARP, OCTETS = ROWS / 8, AHEAD = 4;
    constexpr int STAGES = COPIES_AHEAD ? PRODUCT_STAGES : 1;
    constexpr int ROW_COPIERS = TILE_INPUTS / 8, PASS_ROWS = THREADS / ROW_COPIERS;
    const THREAD Matrices& weights = args.weights;
    const int first_strip = blockIdx.x * STRIPS + 2 * warp();
    const int first = share_of(args).first, end = share_of(args).end;
    const Job job(args, ROWS, [&](const THREAD Job& job) {
        for (int i = 0; i < 2 * AHEAD; i++) prefetch_tile(weights, job.strip(first_strip + i % 2), first + i / 2);
    });
    if (job.is_idle()) return;

    const auto staged = [](int tile, int row) {
        return own_shared<bf16>() + (tile % STAGES * ROWS + row) * STAGED_INPUTS;
    };
    const int copied_row = threadIdx.x / ROW_COPIERS, copied_input = threadIdx.x % ROW_COPIERS * 8;
    // In 16-byte units, which keeps each to one register.
    uint32_t sources[ROWS / PASS_ROWS];
    UNROLL for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
        sources[pass] = (job.x(copied_row + pass * PASS_ROWS) + copied_input - args.x) / 8;
    }
    const auto fetch = [&](int tile) {
        UNROLL for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
            if (tile >= end) break;
            copy_async(staged(tile, copied_row + pass * PASS_ROWS) + copied_input,
                       args.x + size_t(sources[pass]) * 8 + tile * TILE_INPUTS);
        }
        commit_copies();
    };
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) fetch(first + stage);

    const GLOBAL uint8_t* strips[2] = {job.strip(first_strip), job.strip(first_strip + 1)};
    float sums[2 * OCTETS][4] = {};
    // The largest blocks have a multiprocessor to themselves, so they hide their own loads, if registers allow.
    constexpr bool LOADS_EARLY = COPIES_AHEAD && ROWS == MANY_ROWS && FORMAT != Format::Bf16;
    Tile<FORMAT> tiles[2], next[2];
    UNROLL for (int i = 0; i < 2 && LOADS_EARLY; i++) next[i].load(weights, strips[i], first);
    for (int index = first; index < end; index++) {
        UNROLL for (int i = 0; i < 2; i++) {
            if constexpr (LOADS_EARLY) {
                tiles[i] = next[i];
                next[i].load(weights, strips[i], min(index + 1, end - 1));
            } else {
                tiles[i].load(weights, strips[i], index);
            }
            prefetch_tile(weights, strips[i], index + AHEAD);
        }
        await_copies<PRODUCT_STAGES - 2>();
        __syncthreads();
        fetch(index + STAGES - 1);
        if (!COPIES_AHEAD) __syncthreads();

        UNROLL for (int span = 0; span < TILE_SPANS; span++) {
            Pair unpacked[2][2][4];
            UNROLL for (int i = 0; i < 2; i++) tiles[i].unpack(unpacked[i], span);
            UNROLL for (int octet = 0; octet < OCTETS; octet++) {
                Pair inputs[4];
                load_inputs(inputs, staged(index, 8 * octet) + span * SPAN_INPUTS, STAGED_INPUTS);
                UNROLL for (int i = 0; i < 2; i++) mma_bf16(sums[2 * octet + i], unpacked[i][0], inputs[0], inputs[1]);
                UNROLL for (int i = 0; i < 2; i++) mma_bf16(sums[2 * octet + i], unpacked[i][1], inputs[2], inputs[3]);
            }
        }
    }

    // The largest tiles are chosen only when they fill the device as they are.
    if (ROWS < MANY_ROWS && args.splits > 1 && !gather_splits(args, sums)) return;
    write_tile<STRIPS, 2>(job, sums);
}

template <Format FORMAT>
DEVICE void multiply_some(const THREAD Product& args) {
    multiply_tiled<FORMAT, SOME_ROWS, SOME_STRIPS>(args);
}

template <Format FORMAT>
DEVICE void multiply_many(const THREAD Product& args) {
    multiply_tiled<FORMAT, MANY_ROWS, MANY_STRIPS>(args);
}

KERNEL(product_int3_few, Product, 256, 3) { multiply_few<Format::Int3>(args); }
KERNEL(product_int3_some, Product, 128, 4) { multiply_some<Format::Int3>(args); }
KERNEL(product_int3_many, Product, 256, 1) { multiply_many<Format::Int3>(args); }
KERNEL(product_int4_few, Product, 256, 4) { multiply_few<Format::Int4>(args); }
KERNEL(product_int4_some, Product, 128, 4) { multiply_some<Format::Int4>(args); }
KERNEL(product_int4_many, Product, 256, 1) { multiply_many<Format::Int4>(args); }
KERNEL(product_int8_few, Product, 256, 4) { multiply_few<Format::Int8>(args); }
KERNEL(product_int8_some, Product, 128, 3) { multiply_some<Format::Int8>(args); }
KERNEL(product_int8_many, Product, 256, 1) { multiply_many<Format::Int8>(args); }
KERNEL(product_e2m1_few, Product, 256, 4) { multiply_few<Format::E2m1>(args); }
KERNEL(product_e2m1_some, Product, 128, 4) { multiply_some<Format::E2m1>(args); }
KERNEL(product_e2m1_many, Product, 256, 1) { multiply_many<Format::E2m1>(args); }
KERNEL(product_e4m3_few, Product, 256, 4) { multiply_few<Format::E4m3>(args); }
KERNEL(product_e4m3_some, Product, 128, 3) { multiply_some<Format::E4m3>(args); }
KERNEL(product_e4m3_many, Product, 256, 1) { multiply_many<Format::E4m3>(args); }
KERNEL(product_bf16_few, Product, 256, 3) { multiply_few<Format::Bf16>(args); }
KERNEL(product_bf16_some, Product, 128, 3) { multiply_some<Format::Bf16>(args); }
KERNEL(product_bf16_many, Product, 256, 1) { multiply_many<Format::Bf16>(args); }
