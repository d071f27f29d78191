// What attention is told: where queries and entries lie, and how they are divided among blocks.
#pragma once

#include "store.h"

ABI CONSTANT int ATTEND_THREADS = 128;
ABI CONSTANT int ATTEND_ENTRIES = 64;
// After each row in shared memory, to put neighbours in different banks.
ABI CONSTANT int ROW_PADDING = 8;
CONSTANT int ATTEND_WARPS = ATTEND_THREADS / WARP;

// Consecutive rows of one sequence. With pooled entries, there is only one.
ABI struct QueryTile {
    int first_row;
    int rows;
    int position;
    // The pages of the positions' own entries, from page `skipped` on.
    const GLOBAL int* own_pages;
    int skipped;
    const GLOBAL int* pooled_pages;
};

// An entry for each run of positions, in the page where the run ends.
ABI struct Pooled {
    Table table;
    int run;
};

DEVICE const GLOBAL f16* pooled_entry(const THREAD Pooled& pooled, const GLOBAL int* pages, int index) {
    const int end = (index + 1) * pooled.run - 1;
    return pooled.table.at(pages[end / PAGE_TOKENS], 0, end % PAGE_TOKENS / pooled.run);
}

// The grid is (tiles, heads of the cache times parts of their groups, splits of the entries).
ABI struct Attend {
    const GLOBAL QueryTile* tiles;
    // A page for each row. A key is as wide as a query, and starts its entry.
    Table queries;
    // How many of a group's heads a block takes.
    int tile_heads;
    Table own;
    int window;
    // None if its run is zero.
    Pooled pooled;
    // `[row][top_k]`: the pooled entries that a row sees, if it has more than that. Null if it sees all.
    const GLOBAL int* chosen;
    int top_k;
    int value_offset;
    int value_width;
    float scale;
    const GLOBAL float* sinks;
    // `[row][head][distance]`, or null.
    const GLOBAL float* biases;
    int distances;
    // Two lots of entries in shared memory, if they fit, or one.
    int stages;
    // A split has at least this many entries.
    int least_entries;
    GLOBAL float* partials;
    GLOBAL int* arrivals;
    Target y;
    // The results again, ready for a product. May be null.
    Rounded next_x;
};

// Eight threads copy each row. Missing rows become zeros, since even a weight of zero would keep a NaN.
template <int ROWS, class Source>
DEVICE void copy_rows(SHARED f16* to, const THREAD Table& table, Source source) {
    constexpr int PASS_ROWS = ATTEND_THREADS / 8;
    const GLOBAL f16* from[ROWS / PASS_ROWS];
    UNROLL for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
        from[pass] = source(pass * PASS_ROWS + threadIdx.x / 8);
    }
    UNROLL for (int pass = 0; pass < ROWS / PASS_ROWS; pass++) {
        SHARED f16* row = to + (pass * PASS_ROWS + threadIdx.x / 8) * (table.width + ROW_PADDING);
        for (int i = threadIdx.x % 8 * 8; i < table.width; i += 64) {
            copy_async(row + i, from[pass] ? from[pass] + i : table.entries, from[pass] != nullptr);
        }
    }
    commit_copies();
}
