// Products on Hopper, for more than some rows. Two warpgroups take four strips each.
//
// As elsewhere, weights are unpacked in registers as the left operand. But the tensor cores read activations from
// shared memory by themselves, and work on one span while the next is unpacked.
#pragma once

#include "swizzled.h"
#include "tile_sums.h"

ABI CONSTANT int GROUPED_STRIPS = 8;
// The tiles of inputs that are in shared memory at once.
ABI CONSTANT int GROUPED_STAGES = 3;
// Larger tiles are never split, as they have no registers to spare for joining their sums.
ABI CONSTANT int MOST_SPLIT_ROWS = 128;

template <Format FORMAT, int ROWS>
DEVICE void multiply_grouped(const Product& args) {
    if constexpr (HAS_WARPGROUPS) {
        constexpr int AHEAD = 6;
        const Matrices& weights = args.weights;
        const auto [first, end] = share_of(args);
        const uint8_t* strip = nullptr;
        Tile<FORMAT> next;
        const Job job(args, ROWS, [&, first = first](const Job& job) {
            strip = job.strip(blockIdx.x * GROUPED_STRIPS + warp());
            next.load(weights, strip, first);
            for (int i = 1; i < AHEAD; i++) prefetch_tile(weights, strip, first + i);
        });
        if (job.is_idle()) return;

        // A tile of activations is two panels.
        constexpr int PASS_ROWS = GROUPED_STRIPS * WARP / LINE_PIECES, PASSES = ROWS / PASS_ROWS;
        const Panels<ROWS> inputs;
        // In 16-byte units, which keeps each to one register.
        uint32_t sources[PASSES];
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            sources[pass] = (job.x(inputs.own_row() + pass * PASS_ROWS) - args.x) / 8 + inputs.own_piece();
        }
        const auto fetch = [&, end = end](int tile, int stage) {
            UNROLL for (int i = 0; i < 2 * PASSES; i++) {
                if (tile >= end) break;
                const uint4* from = reinterpret_cast<const uint4*>(args.x) + (sources[i / 2] + 2 * LINE_PIECES * tile);
                copy_async(inputs.own_place(2 * stage + i % 2, i / 2 * PASS_ROWS), from + i % 2 * LINE_PIECES);
            }
            commit_copies();
        };
        UNROLL for (int stage = 0; stage < GROUPED_STAGES - 1; stage++) fetch(first + stage, stage);
        float sums[ROWS / 8][4] = {};
        pin(sums);
        Pair unpacked[2][2][4];
        await_copies<GROUPED_STAGES - 2>();
        show_to_products();
        __syncthreads();

        for (int index = first, stage = 0; index < end; index++, stage = (stage + 1) % GROUPED_STAGES) {
            const Tile<FORMAT> tile = next;
            next.load(weights, strip, min(index + 1, end - 1));
            if (index + AHEAD < end) prefetch_tile(weights, strip, index + AHEAD);
            UNROLL for (int span = 0; span < TILE_SPANS; span++) {
                auto& left = unpacked[span % 2];
                await_products<1>();
                tile.unpack(left, span);
                pin(left);
                begin_products();
                UNROLL for (int half = 0; half < 2; half++) {
                    UNROLL for (int row = 0; row < ROWS; row += 64) {
                        const uint64_t right =
                            inputs.operand(2 * stage + span / 2, row, span % 2 * SPAN_INPUTS + 16 * half);
                        start_product_bf16(sums + row / 8, left[half], right);
                    }
                }
                commit_products();
                if (span != 1) continue;

                // By now the last tile's products have ended, so its stage is free, and two spans cover the barrier.
                await_copies<GROUPED_STAGES - 3>();
                show_to_products();
                __syncthreads();
                fetch(index + GROUPED_STAGES - 1, (stage + GROUPED_STAGES - 1) % GROUPED_STAGES);
            }
        }
        await_products<0>();
        pin(sums);
        if (ROWS > MOST_SPLIT_ROWS || args.splits == 1 || gather_splits(args, sums))
            write_tile<GROUPED_STRIPS, 1>(job, sums);
    }
}

// Named for their rows.
KERNEL(product_int3_64, Product, 256, 2) { multiply_grouped<Format::Int3, 64>(args); }
KERNEL(product_int3_128, Product, 256, 1) { multiply_grouped<Format::Int3, 128>(args); }
KERNEL(product_int3_256, Product, 256, 1) { multiply_grouped<Format::Int3, 256>(args); }
KERNEL(product_int4_64, Product, 256, 2) { multiply_grouped<Format::Int4, 64>(args); }
KERNEL(product_int4_128, Product, 256, 1) { multiply_grouped<Format::Int4, 128>(args); }
KERNEL(product_int4_256, Product, 256, 1) { multiply_grouped<Format::Int4, 256>(args); }
KERNEL(product_int8_64, Product, 256, 2) { multiply_grouped<Format::Int8, 64>(args); }
KERNEL(product_int8_128, Product, 256, 1) { multiply_grouped<Format::Int8, 128>(args); }
KERNEL(product_int8_256, Product, 256, 1) { multiply_grouped<Format::Int8, 256>(args); }
KERNEL(product_e2m1_64, Product, 256, 2) { multiply_grouped<Format::E2m1, 64>(args); }
KERNEL(product_e2m1_128, Product, 256, 1) { multiply_grouped<Format::E2m1, 128>(args); }
KERNEL(product_e2m1_256, Product, 256, 1) { multiply_grouped<Format::E2m1, 256>(args); }
KERNEL(product_e4m3_64, Product, 256, 2) { multiply_grouped<Format::E4m3, 64>(args); }
KERNEL(product_e4m3_128, Product, 256, 1) { multiply_grouped<Format::E4m3, 128>(args); }
KERNEL(product_e4m3_256, Product, 256, 1) { multiply_grouped<Format::E4m3, 256>(args); }
KERNEL(product_bf16_64, Product, 256, 2) { multiply_grouped<Format::Bf16, 64>(args); }
KERNEL(product_bf16_128, Product, 256, 1) { multiply_grouped<Format::Bf16, 128>(args); }
KERNEL(product_bf16_256, Product, 256, 1) { multiply_grouped<Format::Bf16, 256>(args); }
