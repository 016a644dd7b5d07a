// What all kernels share. `sources.py` puts the constants and the records of the Python side before it.
// No kernel has a barrier or shared memory, and atomics only count, so results do not depend on how threads are run.
// Every parameter takes eight bytes, as CuPy passes a Python int or float.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// This thread's share of 0..count, however many threads there are.
#define ACROSS(i, count) \
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); i += i64(gridDim.x) * blockDim.x)

// Arrays stay in registers only if every index is known when they are compiled.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

#define INLINE __device__ __forceinline__

#ifdef __CUDA_ARCH__  // cuda_fp16.h has these too, but takes longer to compile than all the rest
INLINE u16 to_float16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE float from_float16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
#endif

// A row of `indexers.contract.Rasters.table`.
struct Raster {
    i64 address, row_stride, column_stride, channel_stride;
};

struct Box {
    i64 top, left, height, width;
};

// The image that this thread works on. It may lie past the last one.
INLINE int own_row() { return blockIdx.z * gridDim.y + blockIdx.y; }

template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return b > a ? b : a; }
template <class T> INLINE T clamped(T value, T low, T high) { return least(most(value, low), high); }  // keeps NaN

template <class T> INLINE T* at(i64 address) { return reinterpret_cast<T*>(address); }

INLINE u64 load_word(i64 address, i64 index, i64 size) {
    if (size == 1) return at<const u8>(address)[index];
    if (size == 2) return at<const u16>(address)[index];
    return size == 4 ? at<const u32>(address)[index] : at<const u64>(address)[index];
}

INLINE void store_word(i64 address, i64 index, i64 size, u64 word) {
    if (size == 1) at<u8>(address)[index] = u8(word);
    else if (size == 2) at<u16>(address)[index] = u16(word);
    else if (size == 4) at<u32>(address)[index] = u32(word);
    else at<u64>(address)[index] = word;
}

INLINE i64 sign_extended(u64 word, i64 size) { return i64(word << (64 - 8 * size)) >> (64 - 8 * size); }

INLINE u64 bits_of(float value) { return __float_as_uint(value); }
INLINE u64 bits_of(double value) { return u64(__double_as_longlong(value)); }
