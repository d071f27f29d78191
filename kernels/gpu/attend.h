// Paged attention with a running softmax, for grouped queries and for latents alike.
//
// A block takes some queries that read the same entries, 64 entries at a time. Its warps divide the entries while they
// score them and the columns while they sum them, so that even values 512 wide fit in registers.
#pragma once

#include "entries.h"

// For `16 * BANDS` queries, and values up to `64 * CHUNKS` wide. A lane has two queries of each band.
template <int BANDS, int CHUNKS>
class Attention {
    static CONSTANT int QUERIES = 16 * BANDS, OWNED = 2 * BANDS, WEIGHT_STRIDE = ATTEND_ENTRIES + ROW_PADDING;
    // Finite, so that a query which has seen nothing yet gives weights of zero and not NaN.
    static CONSTANT float NO_PEAK = -1e30f;

    const THREAD Attend& args;
    const QueryTile tile;
    int group, cache_head, first_in_group;
    // The block's list of entries is `own_count` positions from `oldest` on, and then the pooled ones.
    int oldest, own_count, count;
    const GLOBAL int* chosen = nullptr;
    // `[warp][query]`
    SHARED float* const by_warp = own_shared<float>();
    SHARED f16* const weights = reinterpret_cast<SHARED f16*>(by_warp + ATTEND_WARPS * QUERIES);
    SHARED f16* const queries = weights + QUERIES * WEIGHT_STRIDE;
    const Entries entries;

    // Scores are in powers of two. Until the end, each lane's totals cover only its own entries.
    float peaks[OWNED], totals[OWNED] = {};
    float sums[BANDS][2 * CHUNKS][4] = {};

    struct Query {
        int row, head;
        bool exists;
    };

    DEVICE Query query(int index) const {
        const int row = index / args.tile_heads, in_group = first_in_group + index % args.tile_heads;
        return {row, cache_head * group + in_group, row < tile.rows && in_group < group};
    }

    static DEVICE int owned_query(int owned) { return 8 * owned + fragment_row(); }
    static DEVICE int first_column(int chunk) { return (chunk * ATTEND_WARPS + warp()) * 16; }
    DEVICE int query_stride() const { return args.queries.width + ROW_PADDING; }

    DEVICE const GLOBAL f16* entry(int index) const {
        if (index >= own_count) {
            return pooled_entry(args.pooled, tile.pooled_pages, chosen ? chosen[index - own_count] : index - own_count);
        }
        const int position = oldest + index;
        return args.own.at(tile.own_pages[position / PAGE_TOKENS - tile.skipped], cache_head, position % PAGE_TOKENS);
    }

    DEVICE void fetch(int start) const {
        entries.fetch(start, count, [&](int index) { return entry(index); });
    }

    // Combines each query's values from all lanes and warps.
    template <class Op>
    DEVICE void reduce_by_query(THREAD float (&values)[OWNED]) const {
        UNROLL for (int i = 0; i < OWNED; i++) {
            const float value = warp_reduce<Op, QUARTER_BITS>(values[i]);
            if (fragment_quarter() == 0) by_warp[warp() * QUERIES + owned_query(i)] = value;
        }
        __syncthreads();
        UNROLL for (int i = 0; i < OWNED; i++) {
            const SHARED float* all = by_warp + owned_query(i);
            values[i] = all[0];
            UNROLL for (int other = 1; other < ATTEND_WARPS; other++) values[i] = Op()(values[i], all[other * QUERIES]);
        }
    }

    // Moves a query's running softmax to a peak that may be higher.
    DEVICE void raise_peak(int owned, float peak) THREAD {
        peak = fmaxf(peak, peaks[owned]);
        const float fading = exp2f(peaks[owned] - peak);
        peaks[owned] = peak;
        totals[owned] *= fading;
        UNROLL for (int i = 0; i < 4 * CHUNKS; i++) sum(owned, i) *= fading;
    }

    // A lane has four columns of each chunk for each of its queries.
    DEVICE THREAD float& sum(int owned, int i) THREAD { return sums[owned / 2][i / 2][owned % 2 * 2 + i % 2]; }

    // The scores of a warp's 16 entries: four for each of a lane's queries, in two pairs.
    DEVICE void score(THREAD float (&scores)[OWNED][4], int start) const {
        float products[BANDS][2][4] = {};
        for (int column = 0; column < args.queries.width; column += 16) {
            Pair key[4], query[4];
            entries.load_keys(key, start, 16 * warp(), column);
            UNROLL for (int band = 0; band < BANDS; band++) {
                load_left(query, queries + 16 * band * query_stride() + column, query_stride());
                mma_f16(products[band][0], query, key[0], key[1]);
                mma_f16(products[band][1], query, key[2], key[3]);
            }
        }
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            const Query own = query(owned_query(owned));
            UNROLL for (int i = 0; i < 4; i++) {
                const int index = start + 16 * warp() + i / 2 * 8 + fragment_column() + i % 2;
                const int distance = tile.position + own.row - (oldest + index);
                const bool is_seen =
                    own.exists && (index < own_count ? distance >= 0 && distance < args.window : index < count);
                float score = products[owned / 2][i / 2][owned % 2 * 2 + i % 2] * args.scale;
                if (args.biases && is_seen && distance < args.distances) {
                    const size_t head = size_t(tile.first_row + own.row) * args.queries.heads + own.head;
                    score += args.biases[head * args.distances + distance];
                }
                scores[owned][i] = is_seen ? score * LOG2_E : -INFINITY;
            }
        }
    }

    DEVICE void weigh(const THREAD float (&scores)[OWNED][4]) THREAD {
        float highest[OWNED];
        UNROLL for (int i = 0; i < OWNED; i++) {
            highest[i] = fmaxf(fmaxf(scores[i][0], scores[i][1]), fmaxf(scores[i][2], scores[i][3]));
        }
        reduce_by_query<Max>(highest);
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            raise_peak(owned, highest[owned]);
            SHARED f16* row = weights + owned_query(owned) * WEIGHT_STRIDE + 16 * warp() + fragment_column();
            UNROLL for (int i = 0; i < 4; i += 2) {
                const float low = exp2f(scores[owned][i] - peaks[owned]),
                            high = exp2f(scores[owned][i + 1] - peaks[owned]);
                totals[owned] += low + high;
                *reinterpret_cast<SHARED uint32_t*>(row + 4 * i) = pack_f16(low, high);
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
                if (first_column(chunk) >= args.value_width) break;
                entries.load_values(value, start, first, args.value_offset + first_column(chunk));
                UNROLL for (int band = 0; band < BANDS; band++) {
                    mma_f16(sums[band][2 * chunk], weight[band], value[0], value[1]);
                    mma_f16(sums[band][2 * chunk + 1], weight[band], value[2], value[3]);
                }
            }
        }
    }

    // Joins the running softmaxes of all splits, in a fixed order. True in the one block that then has the whole.
    DEVICE bool gather_splits(int splits) THREAD {
        constexpr int FIELDS = 2 + 4 * CHUNKS;
        const size_t task = blockIdx.y * gridDim.x + blockIdx.x;
        const auto partial = [&](int split, int owned) {
            return args.partials + ((task * gridDim.z + split) * OWNED + owned) * FIELDS * ATTEND_THREADS + threadIdx.x;
        };
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            GLOBAL float* fields = partial(blockIdx.z, owned);
            publish(fields, peaks[owned]), publish(fields + ATTEND_THREADS, totals[owned]);
            peaks[owned] = NO_PEAK, totals[owned] = 0;
            UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
                publish(fields + (2 + i) * ATTEND_THREADS, sum(owned, i));
                sum(owned, i) = 0;
            }
        }
        if (!is_last_to_arrive(args.arrivals + task, splits)) return false;
        for (int split = 0; split < splits; split++) {
            UNROLL for (int owned = 0; owned < OWNED; owned++) {
                const GLOBAL float* fields = partial(split, owned);
                const auto field = [&](int i) { return read_published(fields + i * ATTEND_THREADS); };
                const float peak = field(0);
                raise_peak(owned, peak);
                const float share = exp2f(peak - peaks[owned]);
                totals[owned] += share * field(1);
                UNROLL for (int i = 0; i < 4 * CHUNKS; i++) sum(owned, i) += share * field(2 + i);
            }
        }
        return true;
    }

    DEVICE void write() THREAD {
        UNROLL for (int owned = 0; owned < OWNED; owned++) {
            const Query own = query(owned_query(owned));
            if (!own.exists) continue;
            const float factor =
                1 / (totals[owned] + (args.sinks ? exp2f(args.sinks[own.head] * LOG2_E - peaks[owned]) : 0));
            const size_t start = size_t(tile.first_row + own.row) * args.y.width + own.head * args.value_width;
            UNROLL for (int i = 0; i < 4 * CHUNKS; i++) {
                const int column = first_column(i / 4) + i / 2 % 2 * 8 + fragment_column() + i % 2;
                if (column >= args.value_width) continue;
                args.y.data[start + column] = sum(owned, i) * factor;
                if (args.next_x) args.next_x[start + column] = to_bf16(sum(owned, i) * factor);
            }
        }
    }

    DEVICE explicit Attention(const THREAD Attend& args)
        : args(args), tile(args.tiles[blockIdx.x]), entries(args, queries + QUERIES * query_stride()) {
        group = args.queries.heads / args.own.heads;
        const int parts = ceil_div(group, args.tile_heads);
        cache_head = blockIdx.y / parts, first_in_group = blockIdx.y % parts * args.tile_heads;

        oldest = max(tile.position + 1 - args.window, 0), own_count = tile.position + tile.rows - oldest;
        const int runs = args.pooled.run ? (tile.position + 1) / args.pooled.run : 0;
        if (args.chosen && runs > args.top_k) chosen = args.chosen + size_t(tile.first_row) * args.top_k;
        count = own_count + (chosen ? args.top_k : runs);

        UNROLL for (int owned = 0; owned < OWNED; owned++) peaks[owned] = NO_PEAK;
    }

    DEVICE void attend() THREAD {
        const int share =
            ceil_div(max(ceil_div(count, gridDim.z), args.least_entries), ATTEND_ENTRIES) * ATTEND_ENTRIES;
        const int first = blockIdx.z * share, end = min(first + share, count);
        if (tile.rows == 0 || first >= end) return;
        copy_rows<QUERIES>(queries, args.queries, [&](int index) {
            const Query own = query(index);
            return own.exists ? args.queries.at(tile.first_row + own.row, own.head, 0) : nullptr;
        });
        fetch(first);
        for (int start = first; start < end; start += ATTEND_ENTRIES) {
            const int next = start + ATTEND_ENTRIES;
            await_copies<0>();
            __syncthreads();
            if (next < end && args.stages > 1) fetch(next);
            float scores[OWNED][4];
            score(scores, start);
            weigh(scores);
            add_values(start);
            if (next < end && args.stages == 1) {
                __syncthreads();
                fetch(next);
            }
        }
        reduce_by_query<Sum>(totals);
        if (count <= share || gather_splits(ceil_div(count, share))) write();
    }

public:
    static DEVICE void run(const THREAD Attend& args) {
        await_previous_kernel();
        Attention(args).attend();
    }
};

// Named for the widest value, and the number of queries.
KERNEL(attend_128_by_16, Attend, ATTEND_THREADS, 3) { Attention<1, 2>::run(args); }
KERNEL(attend_128_by_32, Attend, ATTEND_THREADS, 2) { Attention<2, 2>::run(args); }
KERNEL(attend_128_by_64, Attend, ATTEND_THREADS, 2) { Attention<4, 2>::run(args); }
KERNEL(attend_256_by_16, Attend, ATTEND_THREADS, 1) { Attention<1, 4>::run(args); }
KERNEL(attend_256_by_32, Attend, ATTEND_THREADS, 1) { Attention<2, 4>::run(args); }
KERNEL(attend_512_by_16, Attend, ATTEND_THREADS, 1) { Attention<1, 8>::run(args); }
KERNEL(attend_512_by_32, Attend, ATTEND_THREADS, 1) { Attention<2, 8>::run(args); }
