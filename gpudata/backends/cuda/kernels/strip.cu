// A thread makes a strip: STRIP pixels, one under another, in up to LANES channels. It thus decodes each step once for
// several values, its neighbours in a warp write beside it, and any count of channels fits its registers.

// One image of a pass: the `region` of its source that `view` shows, the `area` to make, and where that goes.
struct Image {
    View view;
    Box region, area;
    i64 out;
};

struct Strip {
    int y, x, channel;  // of its first value, counted within the area
    int rows, lanes;    // how many of each lie inside
};

template <class T> using Values = T[STRIP][LANES];

template <class Work> INLINE void for_each_strip(const Image* images, i64 count, i64 channels, Work work) {
    const int groups = int(channels + LANES - 1) / LANES;
    ACROSS(z, layer, count * groups) {
        const int row = int(groups == 1 ? layer : layer / groups), channel = int(layer - i64(row) * groups) * LANES;
        const Image& image = images[row];
        const int height = int(image.area.height), width = int(image.area.width);
        ACROSS(y, band, (height - 1) / STRIP + 1) {
            const int y = int(band) * STRIP, rows = least(height - y, STRIP), lanes = least(int(channels) - channel, LANES);
            ACROSS(x, x, width) work(row, image, Strip{y, int(x), channel, rows, lanes});
        }
    }
}

// Call `put(index, value)` for the values of a strip that the output has.
template <class T, class Put>
INLINE void scatter(const Values<T>& values, Strip strip, Box area, i64 channels, bool channels_first, Put put) {
    const i64 pixel = channels_first ? 1 : channels, plane = channels_first ? area.height * area.width : 1;
    const i64 first = (strip.y * area.width + strip.x) * pixel + strip.channel * plane, line = area.width * pixel;
    EACH(p, STRIP) EACH(c, LANES) {
        if (p < strip.rows && strip.channel + c < channels) put(first + p * line + c * plane, values[p][c]);
    }
}

// Crops, flips and quarter turns move bits and never compute. `steps` has one plain WARP for each image.
template <class Word>
__global__ void copy(const Image* images, i64 count, const double* steps, i64 columns, i64 channels, i64 channels_first) {
    for_each_strip(images, count, channels, [=](int row, const Image& image, Strip strip) {
        const double* m = steps + row * columns + MATRIX;
        const View view = image.view;
        const Box area = image.area;
        const i64 down = int(m[0]) * view.row_stride + int(m[3]) * view.column_stride;
        const i64 across = int(m[1]) * view.row_stride + int(m[4]) * view.column_stride;
        const i64 corner = most(-down, i64(0)) * (area.height - 1) + most(-across, i64(0)) * (area.width - 1);
        const i64 first = corner + strip.y * down + strip.x * across + strip.channel * view.channel_stride;
        Values<Word> words = {};
        EACH(p, STRIP) EACH(c, LANES) {
            if (p < strip.rows && c < strip.lanes)
                words[p][c] = at<const Word>(view.address)[first + p * down + c * view.channel_stride];
        }
        Word* out = at<Word>(image.out);
        scatter(words, strip, area, channels, channels_first, [=](i64 index, Word word) { out[index] = word; });
    });
}
