// Paged attention with a running softmax, for grouped queries and for latents alike.
//
// A block takes some queries that read the same entries, 64 entries at a time. Its warps divide the entries while they
// score them and the columns while they sum them, so that even values 512 wide fit in registers.
#pragma once

#include "attend_block.h"
#include "entries.h"

// For `16 * BANDS` queries, and values up to `64 * CHUNKS` wide.
template <int BANDS, int CHUNKS>
class Attention {
    static CONSTANT int QUERIES = 16 * BANDS, OWNED = 2 * BANDS, WEIGHT_STRIDE = ATTEND_ENTRIES + ROW_PADDING;

    const THREAD Attend& args;
    QueryBlock<BANDS, CHUNKS, false> block;
    // `[warp][query]`
    SHARED float* const by_warp = own_shared<float>();
    SHARED f16* const weights = reinterpret_cast<SHARED f16*>(by_warp + ATTEND_WARPS * QUERIES);
    SHARED f16* const queries = weights + QUERIES * WEIGHT_STRIDE;
    const Entries entries;

    DEVICE int query_stride() const { return args.queries.width + ROW_PADDING; }

    DEVICE void fetch(int start) const {
        entries.fetch(start, block.count, [&](int index) { return block.entry(index); });
    }

    // Combines each query's values from all lanes and warps.
    template <class Op>
    DEVICE void reduce_by_query(THREAD float (&values)[OWNED]) const {
        UNROLL for (int i = 0; i < OWNED; i++) {
            const float value = warp_reduce<Op, QUARTER_BITS>(values[i]);
            if (fragment_quarter() == 0) by_warp[warp() * QUERIES + block.owned_query(i)] = value;
        }
        __syncthreads();
        UNROLL for (int i = 0; i < OWNED; i++) {
            const SHARED float* all = by_warp + block.owned_query(i);
            values[i] = all[0];
            UNROLL for (int other = 1; other < ATTEND_WARPS; other++) values[i] = Op()(values[i], all[other * QUERIES]);
        }
    }

    // Scores a warp's 16 entries, and leaves their weights in shared memory.
    DEVICE void weigh(int start) THREAD {
        float scores[BANDS][2][4] = {};
        for (int column = 0; column < args.queries.width; column += 16) {
            Pair key[4], query[4];
            entries.load_keys(key, start, 16 * warp(), column);
            UNROLL for (int band = 0; band < BANDS; band++) {
                load_left(query, queries + 16 * band * query_stride() + column, query_stride());
                mma_f16(scores[band][0], query, key[0], key[1]);
                mma_f16(scores[band][1], query, key[2], key[3]);
            }
        }
        block.score(scores, start + 16 * warp());
        const auto score = [&](int owned, int i) { return scores[owned / 2][i / 2][owned % 2 * 2 + i % 2]; };

        float highest[OWNED];
        UNROLL for (int i = 0; i < OWNED; i++) {
            highest[i] = fmaxf(fmaxf(score(i, 0), score(i, 1)), fmaxf(score(i, 2), score(i, 3)));
        }
        reduce_by_query<Max>(highest);
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            block.raise_peak(owned, highest[owned]);
            SHARED f16* row = weights + block.owned_query(owned) * WEIGHT_STRIDE + 16 * warp() + fragment_column();
            UNROLL for (int i = 0; i < 4; i += 2) {
                *reinterpret_cast<SHARED uint32_t*>(row + 4 * i) =
                    block.weigh(owned, score(owned, i), score(owned, i + 1));
            }
        }
        __syncthreads();
    }

    DEVICE void add_values(int start) THREAD {
        UNROLL for (int first = 0; first < ATTEND_ENTRIES; first += 16) {
            Pair weight[BANDS][4], value[4];
            UNROLL for (int band = 0; band < BANDS; band++) {
                load_left(weight[band], weights + 16 * band * WEIGHT_STRIDE + first, WEIGHT_STRIDE);
            }
            UNROLL for (int chunk = 0; chunk < CHUNKS; chunk++) {
                if (block.first_column(chunk) >= args.value_width) break;
                entries.load_values(value, start, first, args.value_offset + block.first_column(chunk));
                UNROLL for (int band = 0; band < BANDS; band++) {
                    mma_f16(block.sums[band][2 * chunk], weight[band], value[0], value[1]);
                    mma_f16(block.sums[band][2 * chunk + 1], weight[band], value[2], value[3]);
                }
            }
        }
    }

    DEVICE explicit Attention(const THREAD Attend& args)
        : args(args), block(args), entries(args, queries + QUERIES * query_stride()) {}

    DEVICE void attend() THREAD {
        if (block.is_idle()) return await_previous_kernel();
        // Nearly all entries are from earlier steps, so the first ones can be on their way while the last kernel runs.
        const int ahead = block.first + threadIdx.x;
        if (BANDS == 1 && ahead < min(block.end, block.own_count)) {
            const GLOBAL f16* entry = block.own_entry(ahead);
            for (int i = 0; i < args.own.width; i += 64) prefetch_to_l2(entry + i);
        }
        await_previous_kernel();
        copy_rows<QUERIES>(queries, args.queries, [&](int index) { return block.query_values(index); });
        fetch(block.first);
        for (int start = block.first; start < block.end; start += ATTEND_ENTRIES) {
            const int next = start + ATTEND_ENTRIES;
            await_copies<0>();
            __syncthreads();
            if (next < block.end && args.stages > 1) fetch(next);
            weigh(start);
            add_values(start);
            if (next < block.end && args.stages == 1) {
                __syncthreads();
                fetch(next);
            }
        }
        reduce_by_query<Sum>(block.totals);
        block.finish();
    }

public:
    static DEVICE void run(const THREAD Attend& args) { Attention(args).attend(); }
};

// Named for the widest value, and the number of queries.
KERNEL(attend_128_by_16, Attend, ATTEND_THREADS, 3) { Attention<1, 2>::run(args); }
KERNEL(attend_128_by_32, Attend, ATTEND_THREADS, 2) { Attention<2, 2>::run(args); }
KERNEL(attend_128_by_64, Attend, ATTEND_THREADS, 2) { Attention<4, 2>::run(args); }
KERNEL(attend_256_by_16, Attend, ATTEND_THREADS, 1) { Attention<1, 4>::run(args); }
KERNEL(attend_256_by_32, Attend, ATTEND_THREADS, 1) { Attention<2, 4>::run(args); }
KERNEL(attend_512_by_16, Attend, ATTEND_THREADS, 1) { Attention<1, 8>::run(args); }
KERNEL(attend_512_by_32, Attend, ATTEND_THREADS, 1) { Attention<2, 8>::run(args); }
