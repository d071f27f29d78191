// The lots of entries that a block attends to, copied to shared memory while it works on the lot before.
#pragma once

#include "attend_plan.h"
#include "operands.h"

// A lot is named by its `start` in the block's list of entries.
class Entries {
    const Attend& args;
    f16* stages;

    DEVICE f16* entry(int start, int index) const {
        const int row = start / ATTEND_ENTRIES % args.stages * ATTEND_ENTRIES + index;
        return stages + row * (args.own.width + ROW_PADDING);
    }

public:
    DEVICE Entries(const Attend& args, f16* room) : args(args), stages(room) {}

    // The list has `count` entries, whose addresses `source` gives.
    template <class Source>
    DEVICE void fetch(int start, int count, Source source) const {
        copy_rows<ATTEND_ENTRIES>(entry(start, 0), args.own,
                                  [&](int i) { return start + i < count ? source(start + i) : nullptr; });
    }

    // 16 columns of the 16 entries from `first` on, transposed: a right operand for each 8 entries.
    DEVICE void load_keys(Pair (&to)[4], int start, int first, int column) const {
        load_matrices(to, entry(start, first + lane() % 8 + lane() / 16 * 8) + column + lane() / 8 % 2 * 8);
    }

    // The same as they are: a right operand for each 8 columns.
    DEVICE void load_values(Pair (&to)[4], int start, int first, int column) const {
        load_matrices_transposed(to, entry(start, first + lane() % 16) + column + lane() / 16 * 8);
    }
};
