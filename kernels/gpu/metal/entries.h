// What `../cuda/entries.h` describes. A lot wouldn't fit in 32 KiB of shared memory, and a block reads each element
// only once, so only the entries' addresses go there.
#pragma once

#include "attend_plan.h"
#include "operands.h"

class Entries {
    const int stage_count;
    threadgroup uint64_t* addresses;

    DEVICE threadgroup uint64_t* stage(int start) const {
        return addresses + start / ATTEND_ENTRIES % stage_count * ATTEND_ENTRIES;
    }

    // Two neighbours in an entry.
    DEVICE uint32_t word(int start, int index, int column) const {
        return reinterpret_cast<const device uint32_t*>(stage(start)[index])[column / 2];
    }

public:
    DEVICE Entries(const thread Attend& args, threadgroup f16* room)
        : stage_count(args.stages), addresses(reinterpret_cast<threadgroup uint64_t*>(room)) {}

    // The last entry stands for any that are missing. They get no weight, but must be finite.
    template <class Source>
    DEVICE void fetch(int start, int count, Source source) const {
        const int index = threadIdx.x;
        if (index >= ATTEND_ENTRIES) return;
        stage(start)[index] = reinterpret_cast<uint64_t>(source(min(start + index, count - 1)));
    }

    DEVICE void load_keys(thread Pair (&to)[4], int start, int first, int column) const {
        UNROLL for (int i = 0; i < 2; i++) {
            const int index = first + 8 * i + fragment_column(), own = column + 2 * fragment_row();
            unzip(to[2 * i], to[2 * i + 1], word(start, index, own), word(start, index + 1, own));
        }
    }

    DEVICE void load_values(thread Pair (&to)[4], int start, int first, int column) const {
        UNROLL for (int i = 0; i < 4; i++) {
            to[i] =
                pair_of_f16(word(start, first + 2 * fragment_row() + i % 2, column + i / 2 * 8 + fragment_column()));
        }
    }
};
