// Enough of CUDA for g++ to compile the kernels, and a launcher that runs their threads one after another.
// Built with -fsanitize=thread but without its library, every load and store comes to `touch`.
#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define UNWATCHED extern "C" __attribute__((no_sanitize("thread")))

struct Dim {
    unsigned x, y, z;
};
static struct {
    Dim thread, block, threads, blocks;
} place;
#define threadIdx place.thread
#define blockIdx place.block
#define blockDim place.threads
#define gridDim place.blocks

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline unsigned short to_float16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline float from_float16(unsigned short x) { return __builtin_bit_cast(_Float16, x); }
template <class T> T __ldg(const T* at) { return *at; }
inline void atomicAdd(int* at, int value) { *at += value; }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline double cospi(double x) { return cos(M_PI * x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned long long bytes = (unsigned long long)high << 32 | low;
    unsigned result = 0;
    for (int k = 0; k < 4; ++k) result |= unsigned(bytes >> 8 * (selector >> 4 * k & 7) & 255) << 8 * k;
    return result;
}

// An allocation, and the spans of it that a launch has read and written.
struct Watched {
    int64_t start, end, first_read, end_read, first_written, end_written;
};
static Watched* watched;
static int64_t watched_count, stack_top, stray;

UNWATCHED void touch(void* pointer, int64_t size, int64_t alignment, bool writes) {
    const int64_t at = int64_t(pointer);
    if (uint64_t(stack_top - at) < 1 << 20 || uint64_t(at - int64_t(&place)) < sizeof place) return;
    for (Watched* one = watched; one < watched + watched_count; ++one) {
        if (at < one->start || at + size > one->end || at % alignment) continue;
        int64_t* span = writes ? &one->first_written : &one->first_read;
        if (at < span[0]) span[0] = at;
        if (at + size > span[1]) span[1] = at + size;
        return;
    }
    if (!stray) stray = at;
}

#define HOOKS(size)                                                              \
    UNWATCHED void __tsan_read##size(void* at) { touch(at, size, size > 8 ? 8 : size, false); } \
    UNWATCHED void __tsan_write##size(void* at) { touch(at, size, size > 8 ? 8 : size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
UNWATCHED void __tsan_read_range(void* at, long size) { touch(at, size, 1, false); }
UNWATCHED void __tsan_write_range(void* at, long size) { touch(at, size, 1, true); }
UNWATCHED void __tsan_init() {}

template <class... Parameters, size_t... k>
__attribute__((no_sanitize("thread"))) void
call(void (*kernel)(Parameters...), const int64_t* words, std::index_sequence<k...>) {
    kernel(__builtin_bit_cast(Parameters, words[k])...);
}

// Threads run last to first unless `forwards`, so that no kernel can lean on their order. Gives any stray address, or 0.
template <class... Parameters>
__attribute__((no_sanitize("thread"))) int64_t
launch(void (*kernel)(Parameters...), const Dim* shape, const int64_t* words, Watched* memory, int64_t count,
       bool forwards) {
    watched = memory, watched_count = count, stack_top = int64_t(__builtin_frame_address(0)), stray = 0;
    gridDim = shape[0], blockDim = shape[1];
#define ALONG(index, size) for (unsigned k = 0; k < size && (index = forwards ? k : size - 1 - k, true); ++k)
#define ALL(index, sizes) ALONG(index.z, sizes.z) ALONG(index.y, sizes.y) ALONG(index.x, sizes.x)
    ALL(blockIdx, gridDim) ALL(threadIdx, blockDim) call(kernel, words, std::index_sequence_for<Parameters...>());
    return stray;
}

// A letter for each parameter: pointer, float or integer.
template <class... Parameters> const char* kinds(void (*)(Parameters...)) {
    static_assert(((sizeof(Parameters) == 8) && ...), "CuPy passes Python's numbers as eight bytes");
    static const char letters[] = {
        (std::is_pointer_v<Parameters> ? 'p' : std::is_floating_point_v<Parameters> ? 'f' : 'i')..., 0};
    return letters;
}

#define EXPORT(number, ...)                                                                             \
    UNWATCHED const char* kinds_##number() { return kinds(__VA_ARGS__); }                               \
    UNWATCHED int64_t launch_##number(const Dim* shape, const int64_t* words, Watched* memory, int64_t count, \
                                      int64_t forwards) {                                               \
        return launch(__VA_ARGS__, shape, words, memory, count, forwards);                              \
    }
