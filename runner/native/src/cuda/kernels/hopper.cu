// Fused attention for Hopper, on heads of 128 in a 16-bit ELEMENT ("bf16" or "f16").
//
// A block takes 128 queries of one head. One thread streams keys and values in with the copy engine; two
// warpgroups of 64 queries each take turns on the tensor cores, so that one's softmax hides behind the other's
// products. Two blocks form a cluster, and each fetches half of every tile for both.

typedef unsigned long long u64;
struct alignas(64) TensorMap {
    char opaque[128];
};

constexpr int QUERIES = 128, KEYS = 176, HEAD = 128, STAGES = 2;
// A tile is stored as two halves of 64 channels, so that a row is one 128-byte swizzle unit.
constexpr int ROW_BYTES = 128, QUERY_HALF = QUERIES * ROW_BYTES, KEY_HALF = KEYS * ROW_BYTES;
constexpr int CLUSTER = 2;

#define INLINE __device__ __forceinline__
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define EIGHT(a, i) "+f"(a[i]), "+f"(a[i + 1]), "+f"(a[i + 2]), "+f"(a[i + 3]), "+f"(a[i + 4]), "+f"(a[i + 5]), "+f"(a[i + 6]), "+f"(a[i + 7])
#define SIXTY_FOUR(a) EIGHT(a, 0), EIGHT(a, 8), EIGHT(a, 16), EIGHT(a, 24), EIGHT(a, 32), EIGHT(a, 40), EIGHT(a, 48), EIGHT(a, 56)

// scores (+)= queries × keysᵀ, over 16 channels.
INLINE void multiply_keys(float (&scores)[KEYS / 2], u64 queries, u64 keys, int adds) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %90, 0; wgmma.mma_async.sync.aligned.m64n176k16.f32." ELEMENT "." ELEMENT " {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87"
        "}, %88, %89, p, 1, 1, 0, 0; }"
        : SIXTY_FOUR(scores), EIGHT(scores, 64), EIGHT(scores, 72), EIGHT(scores, 80)
        : "l"(queries), "l"(keys), "r"(adds));
}

// output += weights × values, over 16 keys.
INLINE void multiply_values(float (&output)[HEAD / 2], const unsigned* weights, u64 values) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32." ELEMENT "." ELEMENT " {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
        : SIXTY_FOUR(output)
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(values));
}

// Keeps the compiler from moving reads or writes of accumulators across an asynchronous product.
template <int N>
INLINE void pin(float (&values)[N]) {
    UNROLLED(i, N) asm volatile("" : "+f"(values[i])::"memory");
}

// A tile in shared memory with the 128-byte swizzle, in groups of eight rows.
INLINE u64 describe(unsigned address, unsigned half_bytes) {
    return (address & 0x3ffff) >> 4 | (u64)(half_bytes >> 4) << 16 | (u64)(8 * ROW_BYTES >> 4) << 32 | 1ull << 62;
}

INLINE void wait(unsigned barrier, int parity) {
    asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(barrier), "r"(parity) : "memory");
}

INLINE void expect(unsigned barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Tells the loader of every block in the cluster that this warpgroup is done with a stage.
INLINE void release(unsigned barrier) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 remote; setp.lt.u32 p, %1, %2; @p mapa.shared::cluster.u32 remote, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(threadIdx.x % 128), "n"(CLUSTER) : "memory");
}

INLINE void fetch(unsigned into, const TensorMap& map, int column, int row, unsigned barrier, bool for_cluster) {
#define COPY "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    if (for_cluster) {
        asm volatile(COPY ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(into), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3) : "memory");
    } else {
        asm volatile(COPY " [%0], [%1, {%2, %3}], [%4];" ::"r"(into), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
    }
}

INLINE void join_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE unsigned pack(float low, float high) {
    unsigned both;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

INLINE float power_of_two(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// The online softmax of a thread's two rows. Register i belongs to row (i / 2) % 2.
struct Softmax {
    float scale, highest[2] = {-3e38f, -3e38f}, total[2] = {0, 0}, shrink[2];

    INLINE void absorb(float (&scores)[KEYS / 2]) {
        float before[2] = {highest[0], highest[1]}, offset[2];
        UNROLLED(i, KEYS / 2) highest[i / 2 % 2] = fmaxf(highest[i / 2 % 2], scores[i]);
        UNROLLED(row, 2) {
            UNROLLED(step, 2) highest[row] = fmaxf(highest[row], __shfl_xor_sync(~0u, highest[row], 1 << step));
            shrink[row] = power_of_two((before[row] - highest[row]) * scale);
            total[row] *= shrink[row];
            offset[row] = -highest[row] * scale;
        }
        UNROLLED(i, KEYS / 2) total[i / 2 % 2] += scores[i] = power_of_two(fmaf(scores[i], scale, offset[i / 2 % 2]));
    }
};

// Both maps cover the fused QKV matrix; the second ends at the last key. `scale` is log2(e) / sqrt(HEAD).
extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1) wgmma_attention(
    const __grid_constant__ TensorMap query_map, const __grid_constant__ TensorMap key_map, unsigned* out, int rows, int keys, float scale) {
    extern __shared__ char memory[];
    const unsigned queries = ((unsigned)__cvta_generic_to_shared(memory) + 1023) / 1024 * 1024;
    // Kind 0 is keys and kind 1 is values.
    auto tile = [=](int kind, int index) { return queries + 2 * QUERY_HALF + (kind * STAGES + index % STAGES) * 2 * KEY_HALF; };
    const unsigned queries_full = tile(2, 0);
    auto full = [=](int kind, int index) { return queries_full + 8 + (kind * STAGES + index % STAGES) * 16; };
    auto empty = [=](int kind, int index) { return full(kind, index) + 8; };
    const int tiles = (keys + KEYS - 1) / KEYS, group = __shfl_sync(~0u, threadIdx.x / 128, 0) - 1;

    if (threadIdx.x == 0) {
        auto prepare = [](unsigned barrier, int count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count)); };
        prepare(queries_full, 1);
        UNROLLED(kind, 2) UNROLLED(stage, STAGES) prepare(full(kind, stage), 1), prepare(empty(kind, stage), 2 * CLUSTER);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    join_cluster();

    if (group < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 0) {
            expect(queries_full, 2 * QUERY_HALF);
            UNROLLED(half, 2) fetch(queries + half * QUERY_HALF, query_map, blockIdx.y * HEAD + 64 * half, blockIdx.x * QUERIES, queries_full, false);
            // The last tile comes first, so that only the first needs a mask.
            auto stream = [&](int kind, int index) {
                wait(empty(kind, index), (index / STAGES + 1) % 2);
                expect(full(kind, index), 2 * KEY_HALF);
                int half = blockIdx.x % CLUSTER, column = ((1 + kind) * gridDim.y + blockIdx.y) * HEAD + 64 * half;
                fetch(tile(kind, index) + half * KEY_HALF, key_map, column, (tiles - 1 - index) * KEYS, full(kind, index), true);
            };
#pragma unroll 1
            for (int index = 0; index <= tiles; index++) {
                if (index < tiles) stream(0, index);
                if (index > 0) stream(1, index - 1);
            }
        }
        __syncwarp();
        join_cluster();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        float scores[KEYS / 2], output[HEAD / 2] = {};
        unsigned weights[KEYS / 4];
        Softmax softmax = {scale};
        const u64 own_queries = describe(queries + group * 64 * ROW_BYTES, 16);
        auto start_scores = [&](int index) {
            u64 these = describe(tile(0, index), 16);
            pin(scores);
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            UNROLLED(k, HEAD / 16) multiply_keys(scores, own_queries + (k / 4 * QUERY_HALF + k % 4 * 32) / 16, these + (k / 4 * KEY_HALF + k % 4 * 32) / 16, k > 0);
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        };
        auto start_output = [&](int index) {
            u64 these = describe(tile(1, index), KEY_HALF);
            wait(full(1, index), index / STAGES % 2);
            pin(output);
            UNROLLED(i, KEYS / 4) asm volatile("" : "+r"(weights[i])::"memory");
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
            UNROLLED(k, KEYS / 16) multiply_values(output, weights + 4 * k, these + k * ROW_BYTES);
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        };
        auto give_turn = [&] { asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); };
#define FINISH(pending, accumulators) asm volatile("wgmma.wait_group.sync.aligned " #pending ";" ::: "memory"); pin(accumulators)

        if (group == 1) give_turn();
        wait(queries_full, 0);
        wait(full(0, 0), 0);
        start_scores(0);
        FINISH(0, scores);
        release(empty(0, 0));
        const int present = keys - (tiles - 1) * KEYS - 2 * (threadIdx.x % 4);
        UNROLLED(i, KEYS / 2) if (i / 4 * 8 + i % 2 >= present) scores[i] = -3e38f;
        softmax.absorb(scores);
        UNROLLED(i, KEYS / 4) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
#pragma unroll 1
        for (int index = 1; index < tiles; index++) {
            wait(full(0, index), index / STAGES % 2);
            asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
            start_scores(index);
            start_output(index - 1);
            give_turn();
            FINISH(1, scores);
            release(empty(0, index));
            softmax.absorb(scores);
            pin(scores);
            FINISH(0, output);
            release(empty(1, index - 1));
            UNROLLED(i, KEYS / 4) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
            // After the first few tiles the maximum seldom moves.
            if (__any_sync(~0u, softmax.shrink[0] != 1.0f || softmax.shrink[1] != 1.0f)) {
                UNROLLED(i, HEAD / 2) output[i] *= softmax.shrink[i / 2 % 2];
            }
        }
        if (group == 0) asm volatile("bar.sync 1, 256;" ::: "memory");
        start_output(tiles - 1);
        FINISH(0, output);

        UNROLLED(half, 2) {
            float total = softmax.total[half];
            UNROLLED(step, 2) total += __shfl_xor_sync(~0u, total, 1 << step);
            const float factor = 1.0f / total;
            const int row = blockIdx.x * QUERIES + (threadIdx.x / 32 - 4) * 16 + threadIdx.x % 32 / 4 + 8 * half;
            unsigned* line = out + ((u64)row * gridDim.y + blockIdx.y) * (HEAD / 2) + threadIdx.x % 4;
            if (row < rows) UNROLLED(i, HEAD / 8) line[4 * i] = pack(output[4 * i + 2 * half] * factor, output[4 * i + 2 * half + 1] * factor);
        }
        // A block must outlive the other's last signals to it.
        join_cluster();
    }
}
