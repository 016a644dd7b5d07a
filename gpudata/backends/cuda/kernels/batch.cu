// Work on whole arrays: mixing two images, and checking values.

INLINE i64 partner(i64 row, i64 shift, i64 count) { return row < shift ? row - shift + count : row - shift; }

template <class Real>
__global__ void blend(const Real* images, Real* out, i64 count, i64 length, i64 shift, double share) {
    if (own_row() >= count) return;
    const i64 own = own_row() * length, other = partner(own_row(), shift, count) * length;
    ACROSS(i, length) out[own + i] = images[own + i] * Real(share) + images[other + i] * Real(1 - share);
}

// An image has three axes, in any order. `axes` has the length of each, and the start and stop of the window.
__global__ void paste(i64 images, i64 out, i64 count, i64 size, i64 shift, const i64* axes) {
    if (own_row() >= count) return;
    const i64 middle = axes[3], last = axes[6], length = axes[0] * middle * last;
    const i64 own = own_row() * length, other = partner(own_row(), shift, count) * length;
    ACROSS(i, length) {
        const i64 line = i / last, a = line / middle, b = line - a * middle, c = i - line * last;
        const bool inside = a >= axes[1] && a < axes[2] && b >= axes[4] && b < axes[5] && c >= axes[7] && c < axes[8];
        store_word(out, own + i, size, load_word(images, (inside ? other : own) + i, size));
    }
}

// Sets the flag if a value is out of range. Unsigned values from 2^63 on read as negative, and so are out of it too.
__global__ void find_outside(const i64* values, i64 count, i64 least, i64 most, u8* flag) {
    ACROSS(i, count) {
        if (values[i] < least || values[i] > most) *flag = 1;
    }
}
