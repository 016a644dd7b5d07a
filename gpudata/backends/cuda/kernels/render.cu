// The fused kernel: trace a strip back through its steps, sample the source, run the value steps, write.
// Positions are float64 and are worked out as the CPU does, so that both pick the same pixels.

constexpr int UNSTOPPED = -1;

// Where a strip's pixels lie, and the place of the step that fills each. Even a filled one stays within bounds.
struct Positions {
    double ys[STRIP], xs[STRIP];
    int stops[STRIP];
};

INLINE void confine(const double* step, int axis, double (&positions)[STRIP]) {
    const double border = step[BORDER], filter = step[FILTER];
    const double low = step[RECTANGLE + axis], high = step[RECTANGLE + 2 + axis];
    if (border >= REFLECT) {
        const double inset = border == REFLECT ? 0.5 : 0;
        const double mirror = low + inset, span = most(high - low - 2 * inset, 0.5);
        EACH(p, STRIP) {
            const double distance = positions[p] - mirror;
            positions[p] = mirror + fabs(distance - 2 * span * rint(distance / (2 * span)));
        }
    }
    if (filter == NEAREST) EACH(p, STRIP) positions[p] = floor(positions[p]) + 0.5;
    const double inset = filter <= NEAREST ? 0.5 : 0;  // a filter goes up to the very edge
    EACH(p, STRIP) positions[p] = clamped(positions[p], low + inset, high - inset);
}

INLINE void trace(const double* step, int place, Positions& positions) {
    auto& [ys, xs, stops] = positions;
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

// The source of a strip. `lanes` says where each of its channels lies in a pixel; a grey source gives all its one.
struct Source {
    Raster raster;
    int top, left, height, width;  // of the region
    i64 lanes[LANES];
    int code, size;  // of the dtype
};

// For steps without a filter: each pixel is one of the source's, of any dtype.
template <class R> struct Exact {
    using Real = R;

    static INLINE void sample(const Source& source, const double*, const Positions& positions, Values<Real>& values) {
        EACH(p, STRIP) {
            const int y = clamped(int(positions.ys[p]) - source.top, 0, source.height - 1);
            const int x = clamped(int(positions.xs[p]) - source.left, 0, source.width - 1);
            const i64 first = y * source.raster.row_stride + x * source.raster.column_stride;
            const auto address = source.raster.address;
            EACH(c, LANES) {
                if (c > 0 && source.lanes[c] == source.lanes[0]) values[p][c] = values[p][0];
                else values[p][c] = load<Real>(address, first + source.lanes[c], source.code, source.size);
            }
        }
    }
};

// A step's filter along one axis. Its weights are Pillow's, before they are normalised.
template <class Weight> struct Filter {
    struct Taps {
        int first, end;  // within the region
        Weight offset;   // of the first from the position
    };

    int low, high;
    double reach;
    Weight shrink, slope;
    bool cubic;

    INLINE Filter(const double* step, int axis, int start, int length) : low(start), high(start + length) {
        const double kind = step[FILTER], support = step[SUPPORT + axis];
        cubic = kind == BICUBIC, shrink = 1 / Weight(support), slope = kind == BOX ? 0 : shrink;
        reach = (cubic ? FILTER_RADII_4 : kind == BOX ? FILTER_RADII_2 : FILTER_RADII_3) * support;
    }

    INLINE Taps around(double position) const {
        const int first = clamped(int(position - reach + 0.5), low, high - 1);
        const int end = clamped(int(position + reach + 0.5), first + 1, high);
        return {first - low, end - low, Weight(first + 0.5 - position)};
    }

    INLINE Weight weight(Weight offset) const {
        if (!cubic) return fmax(fma(-slope, fabs(offset), Weight(1)), Weight(0));
        const Weight d = fabs(offset) * shrink;  // Keys's cubic with a = -0.5
        if (d < 1) return (Weight(1.5) * d - Weight(2.5)) * d * d + 1;
        return d < 2 ? ((Weight(-0.5) * d + Weight(2.5)) * d - 4) * d + 2 : 0;
    }
};

// For a first step with a filter. A float source needs float64 weights: whether one counts as zero decides how far
// NaN spreads.
template <class Stored, class R, class Weight> struct Filtered {
    using Real = R;
    using Axis = Filter<Weight>;

    static INLINE void
    sample(const Source& source, const double* step, const Positions& positions, Values<Real>& values) {
        const Axis down(step, 0, source.top, source.height), across(step, 1, source.left, source.width);
        bool upright = true;
        EACH(p, STRIP) upright &= positions.xs[p] == positions.xs[0];
        if (upright) return weigh<STRIP>(source, down, across, positions.ys, positions.xs[0], values);
        EACH(p, STRIP) {
            if (positions.stops[p] == UNSTOPPED)
                weigh<1>(source, down, across, positions.ys + p, positions.xs[p], values + p);
        }
    }

    static INLINE bool counts(Weight weight) { return sizeof(Stored) == 1 || fabs(weight) > ZERO_WEIGHT; }

    // Pixels in one column of the source. Each row under them is weighed once, and serves them all.
    template <int N>
    static INLINE void weigh(
        const Source& source, const Axis& down, const Axis& across, const double* ys, double x, Real (*pixels)[LANES]
    ) {
        const auto columns = across.around(x);
        typename Axis::Taps rows[N];
        int first = source.height, end = 0;
        EACH(p, N) rows[p] = down.around(ys[p]), first = least(first, rows[p].first), end = most(end, rows[p].end);
        Weight totals[N] = {}, line_total = 0;
        const Stored* start = at<const Stored>(source.raster.address) + columns.first * source.raster.column_stride;
        _Pragma("unroll 1") for (int y = first; y < end; ++y) {
            bool wanted = false;
            EACH(p, N) wanted |= y >= rows[p].first && y < rows[p].end;
            if (!wanted) continue;
            Real line[LANES] = {};
            line_total = weigh_line(source, across, columns, start + y * source.raster.row_stride, line);
            EACH(p, N) {
                const Weight weight = down.weight(rows[p].offset + Weight(y - rows[p].first));
                if (y < rows[p].first || y >= rows[p].end || !counts(weight)) continue;
                totals[p] += weight;
                EACH(c, LANES) pixels[p][c] = fma(Real(weight), line[c], pixels[p][c]);
            }
        }
        EACH(p, N) {
            const Real scale = 1 / Real(totals[p] * line_total);
            EACH(c, LANES) pixels[p][c] *= scale;
        }
    }

    // Gives the sum of the weights.
    static INLINE Weight weigh_line(
        const Source& source, const Axis& across, typename Axis::Taps taps, const Stored* pixel, Real (&line)[LANES]
    ) {
        Weight total = 0;
        _Pragma("unroll 1") for (int x = taps.first; x < taps.end; ++x, taps.offset += 1) {
            if (const Weight weight = across.weight(taps.offset); counts(weight)) {
                total += weight;
                EACH(c, LANES) line[c] = fma(Real(weight), Real(__ldg(pixel + source.lanes[c])), line[c]);
            }
            pixel += source.raster.column_stride;
        }
        return total;
    }
};

// Each step is a row of `columns` numbers.
template <class Sampler>
__global__ void __launch_bounds__(THREADS, 1) render(
    const Image* images, i64 count, i64 columns,
    i64 source_code, i64 source_size, i64 source_channels, i64 channels,
    i64 out_code, i64 out_size, i64 out_channels, i64 channels_first
) {
    const int row = own_row();
    Strip strip;
    if (row >= count || !find_strip(images[row].area, int(channels), strip)) return;
    const Image& image = images[row];
    const double* steps = image.steps;
    const int last = int(image.step_count) - 1;

    Positions positions;
    const double top = int(image.area.top) + strip.y + 0.5, left = int(image.area.left) + strip.x + 0.5;
    EACH(p, STRIP) positions.ys[p] = top + p, positions.xs[p] = left, positions.stops[p] = UNSTOPPED;
    for (int place = last; place >= 0; --place) trace(steps + place * columns, place, positions);

    const Box& box = image.region;
    Source source{image.raster, int(box.top), int(box.left), int(box.height), int(box.width)};
    source.code = int(source_code), source.size = int(source_size);
    EACH(c, LANES) source.lanes[c] = least(strip.channel + c, int(source_channels) - 1) * image.raster.channel_stride;
    Values<typename Sampler::Real> values = {};
    Sampler::sample(source, steps, positions, values);

    for (int place = 0; place <= last; ++place)
        apply(steps + place * columns, place, positions.stops, strip, image.area, values);
    store(values, Places(strip, image, out_channels, channels_first), image.out, int(out_code), int(out_size));
}
