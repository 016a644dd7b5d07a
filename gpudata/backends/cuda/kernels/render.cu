// The fused kernel: trace a strip back through its steps, sample the source, run the value steps, write.
// Positions are float64 and are worked out as the CPU does, so that both pick the same pixels.

constexpr int UNSTOPPED = -1;

INLINE void confine(const double* step, int axis, double (&positions)[STRIP]) {
    const double border = step[BORDER], filter = step[FILTER];
    const double low = step[RECTANGLE + axis], high = step[RECTANGLE + 2 + axis];
    if (border >= REFLECT) {
        const double inset = border == REFLECT ? 0.5 : 0, mirror = low + inset, span = most(high - low - 2 * inset, 0.5);
        EACH(p, STRIP) {
            const double distance = positions[p] - mirror;
            positions[p] = mirror + fabs(distance - 2 * span * rint(distance / (2 * span)));
        }
    }
    if (filter == NEAREST) EACH(p, STRIP) positions[p] = floor(positions[p]) + 0.5;
    const double inset = filter <= NEAREST ? 0.5 : 0;  // a filter goes up to the very edge
    EACH(p, STRIP) positions[p] = clamped(positions[p], low + inset, high - inset);
}

INLINE void trace(const double* step, int place, double (&ys)[STRIP], double (&xs)[STRIP], int (&stops)[STRIP]) {
    const int operation = int(step[OPERATION]);
    const bool warps = operation == WARP;
    if (warps) {
        const double* m = step + MATRIX;
        EACH(p, STRIP) {
            const double y = ys[p], x = xs[p];
            ys[p] = m[0] * y + m[1] * x + m[2], xs[p] = m[3] * y + m[4] * x + m[5];
        }
    }
    if (fills(step, operation)) {
        const double* edges = step + RECTANGLE;
        EACH(p, STRIP) {
            const bool inside = ys[p] >= edges[0] && ys[p] < edges[2] && xs[p] >= edges[1] && xs[p] < edges[3];
            if (inside != warps) stops[p] = most(stops[p], place);
        }
    }
    if (warps) confine(step, 0, ys), confine(step, 1, xs);
}

// Where each lane's channel lies in a source pixel. A grey source gives every lane its one.
INLINE void find_lanes(const Image& image, Strip strip, int source_channels, i64 (&offsets)[LANES]) {
    EACH(c, LANES) offsets[c] = least(strip.channel + c, source_channels - 1) * image.view.channel_stride;
}

// For steps without a filter: each pixel is one of the source's, of any dtype.
template <class R> struct Exact {
    using Real = R;

    static INLINE void sample(
        const Image& image, const double*, const i64 (&lanes)[LANES], int code, int size, double y, double x, Real (&pixel)[LANES]
    ) {
        const Box& region = image.region;
        const i64 down = clamped(int(y) - int(region.top), 0, int(region.height) - 1);
        const i64 across = clamped(int(x) - int(region.left), 0, int(region.width) - 1);
        const i64 first = down * image.view.row_stride + across * image.view.column_stride;
        EACH(c, LANES) {
            const bool again = c > 0 && lanes[c] == lanes[0];
            pixel[c] = again ? pixel[0] : load<Real>(image.view.address, first + lanes[c], code, size);
        }
    }
};

// The pixels that a filter weighs around a position, along one axis. Weights are Pillow's, not yet normalised.
template <class Weight> struct Taps {
    int first, count;  // within the region
    Weight offset, shrink, slope;
    bool cubic;

    INLINE Taps(const double* step, int axis, double position, int low, int length) {
        const double filter = step[FILTER], support = step[SUPPORT + axis];
        cubic = filter == BICUBIC, slope = filter == BOX ? 0 : 1;
        const double reach = (cubic ? FILTER_RADII_4 : filter == BOX ? FILTER_RADII_2 : FILTER_RADII_3) * support;
        const int start = clamped(int(position - reach + 0.5), low, low + length - 1);
        first = start - low, count = most(least(int(position + reach + 0.5), low + length) - start, 1);
        offset = Weight(start + 0.5 - position), shrink = 1 / Weight(support);
    }

    INLINE Weight at(Weight place) const {
        const Weight d = fabs(place) * shrink;
        if (!cubic) return fmax(fma(-slope, d, Weight(1)), Weight(0));
        if (d < 1) return (Weight(1.5) * d - Weight(2.5)) * d * d + 1;  // Keys's cubic with a = -0.5
        return d < 2 ? ((Weight(-0.5) * d + Weight(2.5)) * d - 4) * d + 2 : 0;
    }
};

// For a first step with a filter. A float source needs float64 weights: whether one counts as zero decides how far
// NaN spreads.
template <class Source, class R, class Weight> struct Filtered {
    using Real = R;

    static INLINE bool counts(Weight weight) { return sizeof(Source) == 1 || fabs(weight) > ZERO_WEIGHT; }

    static INLINE void sample(
        const Image& image, const double* step, const i64 (&lanes)[LANES], int, int, double y, double x, Real (&pixel)[LANES]
    ) {
        const View view = image.view;
        const Taps<Weight> down(step, 0, y, int(image.region.top), int(image.region.height));
        const Taps<Weight> across(step, 1, x, int(image.region.left), int(image.region.width));
        const Source* corner = at<const Source>(view.address) + down.first * view.row_stride + across.first * view.column_stride;
        Weight total = 0, y_place = down.offset;
        _Pragma("unroll 1") for (int i = 0; i < down.count; ++i, y_place += 1) {
            const Weight y_weight = down.at(y_place);
            if (!counts(y_weight)) continue;
            const Source* source = corner + i * view.row_stride;
            Weight line_total = 0, x_place = across.offset;
            Real line[LANES] = {};
            _Pragma("unroll 1") for (int j = 0; j < across.count; ++j, x_place += 1, source += view.column_stride) {
                const Weight x_weight = across.at(x_place);
                if (!counts(x_weight)) continue;
                line_total += x_weight;
                EACH(c, LANES) line[c] = fma(Real(x_weight), Real(source[lanes[c]]), line[c]);
            }
            total = fma(y_weight, line_total, total);
            EACH(c, LANES) pixel[c] = fma(Real(y_weight), line[c], pixel[c]);
        }
        const Real scale = 1 / Real(total);
        EACH(c, LANES) pixel[c] *= scale;
    }
};

// An image's steps are `step_count` rows of `columns` numbers, and start `table_stride` after the last image's.
template <class Sampler>
__global__ void __launch_bounds__(BLOCK_WIDTH * BLOCK_HEIGHT) render(
    const Image* images, i64 count, const double* table, i64 table_stride, i64 step_count, i64 columns,
    i64 source_code, i64 source_size, i64 source_channels, i64 channels,
    i64 out_code, i64 out_size, i64 out_channels, i64 channels_first
) {
    for_each_strip(images, count, channels, [=](int row, const Image& image, Strip strip) {
        const double* steps = table + row * table_stride;
        const double top = int(image.area.top) + strip.y + 0.5, left = int(image.area.left) + strip.x + 0.5;
        double ys[STRIP], xs[STRIP];
        int stops[STRIP];
        EACH(p, STRIP) ys[p] = top + p, xs[p] = left, stops[p] = UNSTOPPED;
        for (int place = int(step_count) - 1; place >= 0; --place) trace(steps + place * columns, place, ys, xs, stops);

        i64 lanes[LANES];
        find_lanes(image, strip, int(source_channels), lanes);
        Values<typename Sampler::Real> values = {};
        EACH(p, STRIP) {
            if (p < strip.rows && stops[p] == UNSTOPPED)
                Sampler::sample(image, steps, lanes, int(source_code), int(source_size), ys[p], xs[p], values[p]);
        }
        for (int place = 0; place < step_count; ++place) apply(steps + place * columns, place, stops, strip, image.area, values);
        store(values, strip, image, out_channels, channels_first, int(out_code), int(out_size));
    });
}
