// Steps with a margin, and statistics. They follow `gpudata.backends.cpu.neighbours`.
// An image's first step is the one to run, and its input is scratch with a plane for each channel.

INLINE i64 mirrored(i64 place, i64 length) {
    while (place < 0 || place >= length) place = length == 1 ? 0 : place < 0 ? -place : 2 * length - 2 - place;
    return place;
}

// Half of a BLUR or a SHARPEN: along the rows into the image's spare, or else down the columns and back.
template <class Real>
__global__ void smooth(const Image* images, i64 count, const i64* spares, i64 channels, i64 down) {
    const int row = own_row();
    if (row >= count) return;
    const double* step = images[row].steps;
    const i64 height = images[row].region.height, width = images[row].region.width;
    const bool blurs = step[OPERATION] == BLUR, rounds = step[PAIRS + 1] != 0;
    const int margin = int(step[SUPPORT + 1 - down]);
    const Real first_ratio = blurs ? exp(Real(-0.5 / (step[PAIRS] * step[PAIRS]))) : 1, rest = Real(1 - step[PAIRS]);
    Real *planes = at<Real>(images[row].raster.address), *spare = at<Real>(spares[row]);
    ACROSS(pixel, height * width) {
        const i64 y = pixel / width, x = pixel - y * width;
        const i64 place = down ? y : x, length = down ? height : width, stride = down ? width : 1;
        for (i64 i = pixel; i < channels * height * width; i += height * width) {
            const Real* line = (down ? spare : planes) + i - place * stride;
            Real sum = line[place * stride], total = 1, weight = 1, ratio = first_ratio;
            for (int tap = 1; tap <= margin; ++tap) {  // each of a Gaussian's weights follows from the one before
                weight *= ratio, ratio *= first_ratio * first_ratio, total += 2 * weight;
                const i64 before = mirrored(place - tap, length), after = mirrored(place + tap, length);
                sum = fma(weight, line[before * stride] + line[after * stride], sum);
            }
            if (!down) spare[i] = sum / total;
            else if (blurs) planes[i] = sum / total;
            else if (y > 0 && x > 0 && y < height - 1 && x < width - 1) {
                const Real smoothed = (9 * (sum / total) + 4 * planes[i]) * Real(1.0 / 13);
                planes[i] += ((rounds ? rint(smoothed) : smoothed) - planes[i]) * rest;
            }
        }
    }
}

// What is known of a part of a plane: its lowest and highest value, or the sum and the count of its greys.
struct Part {
    double first, second;
};

// The first half of a statistic: each plane's pixels fall into SUMS parts, always in one order, or into a histogram.
template <class Real> __global__ void measure(const Image* images, i64 count, i64 channels, Part* parts, int* levels) {
    const int row = own_row();
    if (row >= count) return;
    const double* step = images[row].steps;
    const i64 area = images[row].region.height * images[row].region.width;
    const int operation = int(step[OPERATION]), own = int(step[CHANNELS]);
    const bool floors = step[PAIRS + 1] != 0;
    const Real scale = Real(step[PAIRS]);
    ACROSS(number, SUMS) {
        for (int channel = 0; channel < (operation == CONTRAST ? 1 : own); ++channel) {
            const Real* plane = at<const Real>(images[row].raster.address) + channel * area;
            const double infinity = __uint_as_float(0x7F800000);
            Part part = operation == CONTRAST ? Part{0, 0} : Part{infinity, -infinity};
            for (i64 i = number; i < area; i += SUMS) {
                const bool mixes = operation == CONTRAST && own == 3;
                const Real x = mixes ? grey_of(plane[i], plane[i + area], plane[i + 2 * area]) : plane[i];
                if (x != x) continue;
                if (operation == CONTRAST) part = {part.first + (floors ? floor(x) : x), part.second + 1};
                else if (operation != EQUALIZE) part = {least(part.first, double(x)), most(part.second, double(x))};
                else atomicAdd(levels + (row * channels + channel) * LEVELS + level_of(x, scale), 1);
            }
            parts[(row * channels + channel) * SUMS + number] = part;
        }
    }
}

// From a histogram to the levels, as Pillow finds them.
INLINE void equalize(int* levels) {
    i64 total = 0, darker = 0;
    for (int level = 0; level < LEVELS; ++level) darker = levels[level] ? total : darker, total += u32(levels[level]);
    const i64 stride = darker / (LEVELS - 1);
    total = stride / 2;
    for (int level = 0; level < LEVELS; ++level) {
        const u32 here = levels[level];
        levels[level] = stride ? int(least(total / stride, i64(LEVELS - 1))) : level, total += here;
    }
}

// The second half: the statistic goes into the step.
template <class Real>
__global__ void settle(const Image* images, i64 count, i64 channels, const Part* parts, int* levels, i64 columns) {
    ACROSS(row, count) {
        double* step = images[row].steps;
        const int operation = int(step[OPERATION]);
        bool within = true;
        for (int channel = 0; channel < int(step[CHANNELS]); ++channel) {
            double* pair = step + PAIRS + 2 * channel;
            if (operation == EQUALIZE) {
                step[LEVELS_AT] = double(i64(levels + row * channels * LEVELS));
                equalize(levels + (row * channels + channel) * LEVELS);
            } else if (operation == CONTRAST && channel > 0) {
                pair[1] = step[PAIRS + 1];
            } else {
                const Part* own = parts + (row * channels + channel) * SUMS;
                auto [first, second] = own[0];
                for (int number = 1; number < SUMS; ++number) {
                    if (operation == CONTRAST) first += own[number].first, second += own[number].second;
                    else first = least(first, own[number].first), second = most(second, own[number].second);
                }
                if (operation == CONTRAST) pair[1] = first / second;
                else if (operation == WITHIN) within &= pair[0] <= first && second <= pair[1];
                else if (first < second) pair[0] = first, pair[1] = (Real(second) - Real(first)) * Real(1 / pair[1]);
                else pair[0] = 0, pair[1] = 1;
            }
        }
        for (i64 place = 0; !within && place < images[row].step_count; ++place, step += columns) {
            if (step[OPERATION] == CLIP) step[OPERATION] = NOTHING, within = true;
        }
    }
}
