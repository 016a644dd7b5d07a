// Value steps on a strip, and the way from and to each dtype. They follow `gpudata.backends.cpu.values`.

INLINE bool fills(const double* step, int operation) {
    return operation == ERASE || operation == NOISE || (operation == WARP && step[BORDER] == FILL);
}

INLINE u64 mixed(u64 word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    return word ^ word >> 31;
}

// Rare work is called, not unrolled, so that it costs the common plans no registers.
__device__ __noinline__ double noise(double seed, int channel, i64 y, i64 x) {
    const u64 bits = mixed(mixed(u64(seed) + channel) + u64(y << 32 | x));
    return sqrt(-2 * log((double(bits >> 32) + 1) * 0x1p-32)) * cospi(double(u32(bits)) * 0x1p-31);
}

__device__ __noinline__ double compressed(int operation, double value, double scale) {
    if (scale == 0) return value;
    return operation == ASINH ? asinh(value * scale) : copysign(log1p(fabs(value * scale)), value);
}

__device__ __noinline__ double raised(double value, double gamma, double white) {
    return value == 0 ? value : copysign(white * pow(fabs(value / white), gamma), value);
}

// A value's place in a histogram. NaN gets 0.
template <class Real> INLINE int level_of(Real value, Real scale) {
    return int(fmin(fmax(value * scale, Real(0)), Real(LEVELS - 1)));
}

template <class Real> INLINE Real grey_of(Real r, Real g, Real b) {
    return r * Real(GREY_WEIGHTS_0) + g * Real(GREY_WEIGHTS_1) + b * Real(GREY_WEIGHTS_2);
}

template <class Real> INLINE void saturate(Real (&rgb)[LANES], Real keep) {
    const Real grey = grey_of(rgb[0], rgb[1], rgb[2]);
    EACH(c, LANES) rgb[c] = grey + (rgb[c] - grey) * keep;
}

template <class Real> INLINE void turn_hue(Real (&rgb)[LANES], Real sixths_added) {
    const Real r = rgb[0], g = rgb[1], b = rgb[2], top = most(most(r, g), b), chroma = top - least(least(r, g), b);
    const Real rise = top == r ? g - b : top == g ? b - r + 2 * chroma : r - g + 4 * chroma;
    const Real sixths = (chroma > 0 ? rise / chroma : 0) + sixths_added;
    EACH(c, LANES) {
        const Real shifted = sixths + Real(5 - 2 * c), k = shifted - 6 * floor(shifted * Real(1.0 / 6));
        rgb[c] = top - chroma * most(Real(0), least(least(k, 4 - k), Real(1)));
    }
}

template <class Real, class Changed> INLINE void change(Values<Real>& values, Changed changed) {
    EACH(p, STRIP) EACH(c, LANES) values[p][c] = changed(values[p][c], p, c);
}

// `stops` has the place of the step that fills each pixel.
template <class Real>
INLINE void apply(
    const double* step, int place, const int (&stops)[STRIP], Strip strip, const Box& area, Values<Real>& values
) {
    const int operation = int(step[OPERATION]);
    if (operation <= WARP && !fills(step, operation)) return;
    const int stride = step[CHANNELS] > 1 ? 2 : 0;
    Real a[LANES], b[LANES];
    EACH(c, LANES) {
        const double* pair = step + PAIRS + stride * (strip.channel + least(c, strip.lanes - 1));
        a[c] = Real(pair[0]), b[c] = Real(pair[1]);
    }
    switch (operation) {
    case SHIFT_SCALE: return change(values, [&](Real x, int, int c) { return (x - a[c]) * b[c]; });
    case CLIP: return change(values, [&](Real x, int, int c) { return clamped(x, a[c], b[c]); });
    case CONTRAST: return change(values, [&](Real x, int, int c) { return b[c] + (x - b[c]) * a[c]; });
    case STRETCH: return change(values, [&](Real x, int, int c) { return (x - a[c]) / b[c]; });
    case LOOK_UP:
    case EQUALIZE:
        return change(values, [&](Real x, int, int c) {
            const int first = stride / 2 * (strip.channel + least(c, strip.lanes - 1)) * LEVELS;
            return x == x ? Real(at<const int>(i64(step[LEVELS_AT]))[first + level_of(x, a[c])]) * b[c] : x;
        });
    case FLOOR: return change(values, [&](Real x, int, int c) { return floor(x * (1 / a[c])) * a[c]; });
    case SOLARIZE: return change(values, [&](Real x, int, int c) { return x >= a[c] ? b[c] - x : x; });
    case GAMMA: return change(values, [&](Real x, int, int) { return Real(raised(x, step[PAIRS], step[PAIRS + 1])); });
    case GRAIN:
        return change(values, [&](Real x, int p, int c) {
            const int channel = least(strip.channel + c, int(step[SUPPORT]) - 1);
            return Real(x + step[PAIRS] * noise(step[PAIRS + 1], channel, area.top + strip.y + p, area.left + strip.x));
        });
    case FILL_NAN: return change(values, [&](Real x, int, int c) { return x == x ? x : a[c]; });
    case VALID: return change(values, [&](Real x, int, int) { return Real(x == x); });
    case ROUND: return change(values, [&](Real x, int, int) { return rint(x); });
    case WARP:
    case ERASE: return change(values, [&](Real x, int p, int c) { return stops[p] == place ? a[c] : x; });
    case NOISE:
        return change(values, [&](Real x, int p, int c) {
            if (stops[p] != place) return x;
            return Real(noise(step[PAIRS], strip.channel + c, area.top + strip.y + p, area.left + strip.x));
        });
    case SIGNED_LOG:
    case ASINH:
        return change(values, [&](Real x, int, int c) {
            return c < strip.lanes ? Real(compressed(operation, x, step[PAIRS + stride * (strip.channel + c)])) : x;
        });
    case SATURATION: EACH(p, STRIP) saturate(values[p], a[0]); return;
    case HUE: EACH(p, STRIP) turn_hue(values[p], Real(6 * step[PAIRS])); return;
    }
}

INLINE bool is_signed(int code) { return code == INT8 || code == INT16 || code == INT32 || code == INT64; }

__device__ __noinline__ double load_rare(i64 address, i64 index, int code, int size) {
    const u64 word = load_word(address, index, size);
    if (code == FLOAT16) return from_float16(u16(word));
    if (code == BFLOAT16) return __uint_as_float(u32(word) << 16);
    return is_signed(code) ? double(sign_extended(word, size)) : double(word);
}

template <class Real> INLINE Real load(i64 address, i64 index, int code, int size) {
    if (code <= UINT8) return at<const u8>(address)[index];
    return code >= FLOAT32 ? at<const Real>(address)[index] : Real(load_rare(address, index, code, size));
}

INLINE u16 to_bfloat16(float value) {
    const u32 bits = __float_as_uint(value);
    return value == value ? u16((bits + 0x7FFF + (bits >> 16 & 1)) >> 16) : 0x7FC0;
}

template <class Real> INLINE u8 to_uint8(Real value) { return u8(rint(fmin(fmax(value, Real(0)), Real(255)))); }

// Integers are rounded, and held within their range.
__device__ __noinline__ void store_rare(i64 address, i64 index, int code, int size, double value) {
    const double half = double(u64(1) << (8 * size - 1)), low = is_signed(code) ? -half : 0;
    const double beyond = code == BOOL ? 2 : low + 2 * half, high = least(beyond - 1, beyond * (1 - 0x1p-53));
    const double whole = rint(fmin(fmax(value, low), high));
    store_word(address, index, size, code == FLOAT64 ? bits_of(value) : whole < 0 ? u64(i64(whole)) : u64(whole));
}

template <class Real> INLINE void store(const Values<Real>& values, const Places& places, i64 out, int code, int size) {
    switch (code) {
    case FLOAT32: return places.write(values, [=](i64 i, Real x) { at<float>(out)[i] = float(x); });
    case FLOAT16: return places.write(values, [=](i64 i, Real x) { at<u16>(out)[i] = to_float16(float(x)); });
    case BFLOAT16: return places.write(values, [=](i64 i, Real x) { at<u16>(out)[i] = to_bfloat16(float(x)); });
    case UINT8: return places.write(values, [=](i64 i, Real x) { at<u8>(out)[i] = to_uint8(x); });
    default: return places.write(values, [=](i64 i, Real x) { store_rare(out, i, code, size, x); });
    }
}
