// Everything between the matrix products. Each kernel takes one pass over memory and computes in float32.
// NVRTC has no headers to rely on, so the 16-bit types are converted here.

typedef unsigned long long u64;
enum Type { F32, BF16, F16 };

// The same layout as `View` in kernels.rs.
struct View {
    char* data;
    u64 stride;
    u64 type;
};

// One vector of an AdaLN table for each row; see `Pick` in device.rs.
struct Pick {
    const float* table;
    const unsigned char* codes;
    u64 time_stride, tag_stride;

    __device__ View of(u64 row) const {
        int code = codes[row];
        return {(char*)(table + code / 3 * time_stride + code % 3 * tag_stride), 0, F32};
    }
};

__device__ float widen(unsigned short bits, u64 type) {
    if (type == BF16) return __uint_as_float((unsigned)bits << 16);
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ unsigned short narrow(float value, u64 type) {
    unsigned short bits;
    if (type == F16) {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    } else {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        unsigned all = __float_as_uint(value);
        bits = value != value ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
#endif
    }
    return bits;
}

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
    T at[N];
};

#define EACH(i) _Pragma("unroll") for (int i = 0; i < N; i++)

template <int N>
__device__ __forceinline__ Vector<float, N> load(View from, u64 row, u64 column) {
    u64 index = row * from.stride + column;
    if (from.type == F32) return *(Vector<float, N>*)(from.data + 4 * index);
    Vector<unsigned short, N> bits = *(Vector<unsigned short, N>*)(from.data + 2 * index);
    Vector<float, N> values;
    if (from.type == BF16) EACH(i) values.at[i] = widen(bits.at[i], BF16);
    else EACH(i) values.at[i] = widen(bits.at[i], F16);
    return values;
}

template <int N>
__device__ __forceinline__ void store(View into, u64 row, u64 column, Vector<float, N> values) {
    u64 index = row * into.stride + column;
    if (into.type == F32) {
        *(Vector<float, N>*)(into.data + 4 * index) = values;
        return;
    }
    Vector<unsigned short, N> bits;
    if (into.type == BF16) EACH(i) bits.at[i] = narrow(values.at[i], BF16);
    else EACH(i) bits.at[i] = narrow(values.at[i], F16);
    *(Vector<unsigned short, N>*)(into.data + 2 * index) = bits;
}

__device__ float get(View from, u64 row, u64 column) { return load<1>(from, row, column).at[0]; }
__device__ void set(View into, u64 row, u64 column, float value) { store<1>(into, row, column, {value}); }
__device__ float silu_of(float x) { return __fdividef(x, 1.0f + __expf(-x)); }

// Every thread gets the block's sum or maximum, formed in a fixed order.
template <bool MAXIMUM>
__device__ float across_block(float value) {
    __shared__ float warps[32];
    auto across_warp = [](float own) {
        for (int distance = 16; distance; distance /= 2) {
            float other = __shfl_xor_sync(~0u, own, distance);
            own = MAXIMUM ? fmaxf(own, other) : own + other;
        }
        return own;
    };
    value = across_warp(value);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    return across_warp(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : MAXIMUM ? -3e38f : 0.0f);
}

// A block takes one row, and its threads take the columns N at a time.
#define KERNEL extern "C" __global__ void
#define ROW ((u64)blockIdx.x)
#define COLUMNS(N) for (u64 column = N * threadIdx.x; column < width; column += N * blockDim.x)

// `Uniform::at` in seed.rs, with no fused multiply-add, so that both devices get the same bits.
KERNEL seed(View into, u64 width, u64 key, float centre, float radius, u64 part_rows, u64 whole_rows, u64 whole_width, u64 first) {
    u64 start = (ROW / part_rows * whole_rows + ROW % part_rows) * whole_width + first;
    COLUMNS(1) {
        u64 z = key + (start + column + 1) * 0x9e3779b97f4a7c15ull;
        z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
        z = (z ^ z >> 27) * 0x94d049bb133111ebull;
        float unit = (float)(unsigned)((z ^ z >> 31) >> 40) * (1.0f / 8388608.0f) - 1.0f;
        set(into, ROW, column, __fadd_rn(centre, __fmul_rn(radius, unit)));
    }
}

KERNEL copy_rows(View into, u64 width, View from) { COLUMNS(1) set(into, ROW, column, get(from, ROW, column)); }

KERNEL add_scaled(View into, u64 width, View from, float scale) {
    COLUMNS(1) set(into, ROW, column, get(into, ROW, column) + scale * get(from, ROW, column));
}

KERNEL silu(View x, u64 width) { COLUMNS(1) set(x, ROW, column, silu_of(get(x, ROW, column))); }

KERNEL absolute_sums(View from, u64 width, View sums) {
    float sum = 0;
    COLUMNS(1) sum += fabsf(get(from, ROW, column));
    sum = across_block<false>(sum);
    if (threadIdx.x == 0) set(sums, ROW, 0, sum);
}

KERNEL softmax(View into, u64 width, View scores) {
    float highest = -3e38f, total = 0;
    COLUMNS(1) highest = fmaxf(highest, get(scores, ROW, column));
    highest = across_block<true>(highest);
    COLUMNS(1) total += __expf(get(scores, ROW, column) - highest);
    total = across_block<false>(total);
    COLUMNS(1) set(into, ROW, column, __expf(get(scores, ROW, column) - highest) / total);
}

template <int N>
__device__ void swiglu(View into, u64 width, View from, float scale) {
    COLUMNS(N) {
        Vector<float, N> gate = load<N>(from, ROW, column), up = load<N>(from, ROW, width + column);
        EACH(i) up.at[i] *= scale * silu_of(gate.at[i]);
        store(into, ROW, column, up);
    }
}

// A null `update`, `normed` or table leaves that part out.
template <int N>
__device__ void update_and_norm(View x, u64 width, View update, Pick gate, View normed, View weight, float epsilon, Pick shift) {
    x.type = weight.type = F32;
    float squares = 0;
    Vector<float, N> values;
    COLUMNS(N) {
        values = load<N>(x, ROW, column);
        if (update.data) {
            Vector<float, N> added = load<N>(update, ROW, column);
            if (gate.table) {
                Vector<float, N> gates = load<N>(gate.of(ROW), 0, column);
                EACH(i) added.at[i] *= gates.at[i];
            }
            EACH(i) values.at[i] += added.at[i];
            store(x, ROW, column, values);
        }
        EACH(i) squares += values.at[i] * values.at[i];
    }
    if (!normed.data) return;
    float factor = rsqrtf(across_block<false>(squares) / width + epsilon);
    COLUMNS(N) {
        // A thread with one vector still holds it.
        if (width > N * blockDim.x) values = load<N>(x, ROW, column);
        Vector<float, N> weights = load<N>(weight, 0, column);
        EACH(i) values.at[i] *= factor * weights.at[i];
        if (shift.table) {
            Vector<float, N> shifts = load<N>(shift.of(ROW), 0, column), scales = load<N>(shift.of(ROW), 0, width + column);
            EACH(i) values.at[i] = values.at[i] * (1.0f + scales.at[i]) + shifts.at[i];
        }
        store(normed, ROW, column, values);
    }
}

#define AT_VECTOR_LENGTH(N)                                                                              \
    KERNEL swiglu_##N(View into, u64 width, View from, float scale) { swiglu<N>(into, width, from, scale); } \
    KERNEL update_and_norm_##N(View x, u64 width, View update, Pick gate, View normed, View weight, float epsilon, Pick shift) { \
        update_and_norm<N>(x, width, update, gate, normed, weight, epsilon, shift);                      \
    }
AT_VECTOR_LENGTH(1)
AT_VECTOR_LENGTH(8)

// Any shape: a thread takes one whole head. `width` covers the queries and the keys.
KERNEL norm_heads_1(View qkv, u64 width, View query_weight, View key_weight, float epsilon, u64 head_size, View rotation, u64 pairs) {
    COLUMNS(head_size) {
        float squares = 0;
        for (u64 i = 0; i < head_size; i++) squares += get(qkv, ROW, column + i) * get(qkv, ROW, column + i);
        float factor = rsqrtf(squares / head_size + epsilon);
        auto normed = [&](u64 i) { return get(qkv, ROW, column + i) * factor * get(2 * column < width ? query_weight : key_weight, 0, i); };
        for (u64 i = 0; i < pairs; i++) {
            float u = normed(i), v = normed(pairs + i), cosine = get(rotation, ROW, i), sine = get(rotation, ROW, pairs + i);
            set(qkv, ROW, column + i, u * cosine - v * sine);
            set(qkv, ROW, column + pairs + i, v * cosine + u * sine);
        }
        for (u64 i = 2 * pairs; i < head_size; i++) set(qkv, ROW, column + i, normed(i));
    }
}

// A head is spread over neighbouring lanes of a warp, so its size over 8 must divide 32, and `width` must fill warps.
// A thread meets the same channels in every head, and takes a query and a key at a time.
KERNEL norm_heads_8(View qkv, u64 width, View query_weight, View key_weight, float epsilon, u64 head_size, View rotation, u64 pairs) {
    constexpr int N = 8;
    rotation.type = query_weight.type = key_weight.type = F32;
    int lanes = head_size / N, channel = threadIdx.x % lanes * N, half = pairs;
    bool is_first = channel < half, is_rotated = channel < 2 * half;
    int partner = threadIdx.x % 32 + (is_first ? half : is_rotated ? -half : 0) / N;
    Vector<float, N> cosines, sines, weights[2] = {load<N>(query_weight, 0, channel), load<N>(key_weight, 0, channel)};
    EACH(i) cosines.at[i] = 1, sines.at[i] = 0;
    if (is_rotated) {
        cosines = load<N>(rotation, ROW, is_first ? channel : channel - half);
        sines = load<N>(rotation, ROW, is_first ? half + channel : channel);
        if (is_first) EACH(i) sines.at[i] = -sines.at[i];
    }
    width /= 2;
    COLUMNS(N) {
        Vector<float, N> both[2] = {load<N>(qkv, ROW, column), load<N>(qkv, ROW, width + column)};
#pragma unroll
        for (int side = 0; side < 2; side++) {
            Vector<float, N>& values = both[side];
            float squares = 0;
            EACH(i) squares += values.at[i] * values.at[i];
            for (int distance = lanes / 2; distance; distance /= 2) squares += __shfl_xor_sync(~0u, squares, distance);
            float factor = rsqrtf(squares / head_size + epsilon);
            EACH(i) {
                float own = values.at[i] * factor * weights[side].at[i];
                values.at[i] = own * cosines.at[i] + __shfl_sync(~0u, own, partner) * sines.at[i];
            }
            store(qkv, ROW, side * width + column, values);
        }
    }
}
