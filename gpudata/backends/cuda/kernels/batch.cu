// Work that looks at a whole image, or at two.

constexpr int SUMS_A_SIDE = 32;
static_assert(SUMS_A_SIDE * SUMS_A_SIDE == SUMS);

// The first half of a mean: each image's pixels fall into SUMS sums, always in one order.
template <class Real>
__global__ void sum_grey(const Raster* rasters, const Box* boxes, i64 count, i64 channels, double* sums) {
    const int row = own_row();
    if (row >= count) return;
    const Raster raster = rasters[row];
    const i64 height = boxes[row].height, width = boxes[row].width, next = raster.channel_stride;
    ACROSS(part, SUMS) {
        double sum = 0;
        for (i64 y = part / SUMS_A_SIDE; y < height; y += SUMS_A_SIDE) {
            for (i64 x = part % SUMS_A_SIDE; x < width; x += SUMS_A_SIDE) {
                const Real* pixel = at<const Real>(raster.address) + y * raster.row_stride + x * raster.column_stride;
                if (channels != 3) sum += pixel[0];
                else sum += pixel[0] * GREY_WEIGHTS_0 + pixel[next] * GREY_WEIGHTS_1 + pixel[2 * next] * GREY_WEIGHTS_2;
            }
        }
        sums[part * count + row] = sum / double(height * width);
    }
}

// The second half: the mean goes into the image's CONTRAST steps.
__global__ void set_mean_grey(const double* sums, i64 count, double* table, i64 step_count, i64 columns) {
    ACROSS(row, count) {
        double mean = 0;
        for (int part = 0; part < SUMS; ++part) mean += sums[part * count + row];
        for (i64 place = 0; place < step_count; ++place) {
            double* step = table + (row * step_count + place) * columns;
            if (step[OPERATION] == CONTRAST) step[PAIRS + 1] = mean;
        }
    }
}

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
