// Work that looks at a whole image, or at two.

// The first half of a mean: each image's pixels fall into a square of SUMS_A_SIDE sums a side, always in one order.
template <class Real>
__global__ void sum_grey(const View* views, const Box* boxes, i64 count, i64 channels, double* sums) {
    ACROSS(z, row, count) ACROSS(y, top, SUMS_A_SIDE) ACROSS(x, left, SUMS_A_SIDE) {
        const View view = views[row];
        const Box box = boxes[row];
        double sum = 0;
        for (i64 y = top; y < box.height; y += SUMS_A_SIDE) {
            for (i64 x = left; x < box.width; x += SUMS_A_SIDE) {
                const Real* pixel = at<const Real>(view.address) + y * view.row_stride + x * view.column_stride;
                if (channels != 3) sum += pixel[0];
                else sum += pixel[0] * GREY_WEIGHTS_0 + pixel[view.channel_stride] * GREY_WEIGHTS_1 + pixel[2 * view.channel_stride] * GREY_WEIGHTS_2;
            }
        }
        sums[(top * SUMS_A_SIDE + left) * count + row] = sum / double(box.height * box.width);
    }
}

// The second half: the mean goes into the image's CONTRAST steps.
__global__ void set_mean_grey(const double* sums, i64 count, double* table, i64 step_count, i64 columns) {
    ACROSS(x, row, count) {
        double mean = 0;
        for (int part = 0; part < SUMS_A_SIDE * SUMS_A_SIDE; ++part) mean += sums[part * count + row];
        for (i64 place = 0; place < step_count; ++place) {
            double* step = table + (row * step_count + place) * columns;
            if (step[OPERATION] == CONTRAST) step[PAIRS + 1] = mean;
        }
    }
}

INLINE i64 partner(i64 row, i64 shift, i64 count) { return row < shift ? row - shift + count : row - shift; }

template <class Real>
__global__ void blend(const Real* images, Real* out, i64 count, i64 length, i64 shift, double share) {
    const Real own = Real(share), other = Real(1 - share);
    ACROSS(y, row, count) ACROSS(x, i, length) {
        out[row * length + i] = images[row * length + i] * own + images[partner(row, shift, count) * length + i] * other;
    }
}

// An image has three axes, in any order. `axes` has the length of each, and the start and stop of the window.
__global__ void paste(i64 images, i64 out, i64 count, i64 size, i64 shift, const i64* axes) {
    const i64 middle = axes[3], last = axes[6], length = axes[0] * middle * last;
    ACROSS(y, row, count) ACROSS(x, i, length) {
        const i64 line = i / last, a = line / middle, b = line - a * middle, c = i - line * last;
        const bool inside = a >= axes[1] && a < axes[2] && b >= axes[4] && b < axes[5] && c >= axes[7] && c < axes[8];
        const i64 from = inside ? partner(row, shift, count) : row;
        store_word(out, row * length + i, size, load_word(images, from * length + i, size));
    }
}
