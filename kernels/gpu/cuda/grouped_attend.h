// Attention for prompts on Hopper, with keys and values 128 wide.
//
// A block is one warpgroup with 64 queries. Its warps divide those, so scores and weights never leave registers.
#pragma once

#include "attend_block.h"
#include "swizzled.h"

ABI CONSTANT int GROUPED_HEAD = 128;

class GroupedAttention {
    // A lot of entries is two panels of keys, and two of values.
    static constexpr int LOT_PANELS = 2 * GROUPED_HEAD / LINE_ELEMENTS, STEPS = GROUPED_HEAD / 16;

    QueryBlock<1, STEPS, true> block;
    const Panels<ATTEND_ENTRIES> panels;
    Pair queries[STEPS][4];

    static DEVICE int first_panel(int start) { return start / ATTEND_ENTRIES % 2 * LOT_PANELS; }

    // Missing entries become zeros, since even a weight of zero would keep a NaN.
    DEVICE void fetch(int start) const {
        constexpr int PASS_ROWS = ATTEND_THREADS / LINE_PIECES, PASSES = ATTEND_ENTRIES / PASS_ROWS;
        const auto index = [&](int pass) { return start + pass * PASS_ROWS + panels.own_row(); };
        const f16* from[PASSES];
        UNROLL for (int pass = 0; pass < PASSES; pass++) from[pass] =
            block.own_entry(min(index(pass), block.count - 1));
        UNROLL for (int i = 0; i < PASSES * LOT_PANELS; i++) {
            const int pass = i / LOT_PANELS, panel = i % LOT_PANELS;
            copy_async(panels.own_place(first_panel(start) + panel, pass * PASS_ROWS),
                       from[pass] + panel * LINE_ELEMENTS + 8 * panels.own_piece(), index(pass) < block.count);
        }
        commit_copies();
    }

    DEVICE void load_queries() {
        UNROLL for (int owned = 0; owned < 2; owned++) {
            const auto pairs = reinterpret_cast<const Pair*>(block.query_values(block.owned_query(owned)));
            UNROLL for (int i = 0; i < 2 * STEPS; i++) {
                queries[i / 2][i % 2 * 2 + owned] = pairs ? pairs[4 * i + fragment_quarter()] : 0;
            }
        }
    }

    DEVICE void weigh(Pair (&weights)[4][4], const float (&scores)[8][4]) {
        UNROLL for (int owned = 0; owned < 2; owned++) {
            float highest = -INFINITY;
            UNROLL for (int i = 0; i < 16; i++) highest = fmaxf(highest, scores[i / 2][2 * owned + i % 2]);
            block.raise_peak(owned, warp_reduce<Max, QUARTER_BITS>(highest));
            UNROLL for (int i = 0; i < 8; i++) {
                weights[i / 2][i % 2 * 2 + owned] = block.weigh(owned, scores[i][2 * owned], scores[i][2 * owned + 1]);
            }
        }
    }

    DEVICE void take_lot(int start) {
        await_copies<0>();
        show_to_products();
        __syncthreads();
        float scores[1][8][4] = {};
        pin(scores), pin(queries);
        begin_products();
        UNROLL for (int i = 0; i < STEPS; i++) {
            start_product_f16(scores[0], queries[i], panels.operand(first_panel(start) + i / 4, 0, i % 4 * 16));
        }
        commit_products();
        if (start + ATTEND_ENTRIES < block.end) fetch(start + ATTEND_ENTRIES);
        await_products<0>();
        pin(scores);

        Pair weights[4][4];
        block.score(scores, start);
        weigh(weights, scores[0]);
        pin(weights), pin(block.sums);
        begin_products();
        UNROLL for (int i = 0; i < 8; i++) {
            const uint64_t values = panels.operand(first_panel(start) + 2 + i % 2, i / 2 * 16, 0);
            start_product_f16<true>(block.sums[0] + i % 2 * 8, weights[i / 2], values);
        }
        commit_products();
        await_products<0>();
        pin(block.sums);
    }

public:
    DEVICE explicit GroupedAttention(const Attend& args) : block(args) {}

    DEVICE void run() {
        await_previous_kernel();
        if (block.is_idle()) return;
        fetch(block.first);
        load_queries();
        for (int start = block.first; start < block.end; start += ATTEND_ENTRIES) take_lot(start);
        UNROLL for (int i = 0; i < 2; i++) block.totals[i] = warp_reduce<Sum, QUARTER_BITS>(block.totals[i]);
        block.finish();
    }
};

KERNEL(attend_128_grouped, Attend, ATTEND_THREADS, 2) {
    if constexpr (HAS_WARPGROUPS) GroupedAttention(args).run();
}
