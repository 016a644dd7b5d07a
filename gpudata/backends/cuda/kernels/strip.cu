// A thread makes a strip: STRIP pixels, one under another, in up to LANES channels. It thus decodes each step once for
// several values, its neighbours in a warp write beside it, and any count of channels fits its registers.

// One stage of an image: the `region` of its input that `raster` shows, the `area` to make, and where that goes.
struct Image {
    Raster raster;
    Box region, area;
    i64 out, channel_stride;
    double* steps;
    i64 step_count;
};

struct Strip {
    int y, x, channel;  // of its first value, counted within the area
    int rows, lanes;    // how many of each lie inside
};

template <class T> using Values = T[STRIP][LANES];

// A block makes a tile of strips. The grid has as many as the largest image needs, so a thread may find none.
INLINE bool find_strip(const Box& area, int channels, Strip& strip) {
    const u32 height = u32(area.height), width = u32(area.width);
    const u32 groups = (channels - 1) / LANES + 1, across = (width - 1) / TILE_WIDTH + 1, tile = blockIdx.x / groups;
    const u32 x = tile % across * TILE_WIDTH + threadIdx.x % TILE_WIDTH;
    const u64 y = u64(tile / across) * TILE_HEIGHT + threadIdx.x / TILE_WIDTH * STRIP;
    const int channel = blockIdx.x % groups * LANES;
    strip = {int(y), int(x), channel, int(least(height - y, u64(STRIP))), least(channels - channel, LANES)};
    return y < height && x < width;
}

// Where a strip's values go in the output, which may have fewer channels than the strip.
struct Places {
    i64 first, line, plane;
    int rows, lanes;

    INLINE Places(Strip strip, const Image& image, i64 channels, bool channels_first) {
        const i64 pixel = channels_first ? 1 : channels;
        line = image.area.width * pixel, plane = channels_first ? image.channel_stride : 1;
        first = strip.y * line + strip.x * pixel + strip.channel * plane;
        rows = strip.rows, lanes = int(channels) - strip.channel;
    }

    template <class T, class Put> INLINE void write(const Values<T>& values, Put put) const {
        EACH(p, STRIP) EACH(c, LANES) {
            if (p < rows && c < lanes) put(first + p * line + c * plane, values[p][c]);
        }
    }
};

// Crops, flips and quarter turns move bits and never compute. Each image has one plain WARP.
template <class Word>
__global__ void copy(const Image* images, i64 count, i64 channels, i64 channels_first) {
    const int row = own_row();
    Strip strip;
    if (row >= count || !find_strip(images[row].area, int(channels), strip)) return;
    const double* m = images[row].steps + MATRIX;
    const Raster raster = images[row].raster;
    const Box area = images[row].area;
    const i64 down = int(m[0]) * raster.row_stride + int(m[3]) * raster.column_stride;
    const i64 across = int(m[1]) * raster.row_stride + int(m[4]) * raster.column_stride;
    const i64 corner = most(-down, i64(0)) * (area.height - 1) + most(-across, i64(0)) * (area.width - 1);
    const i64 first = corner + strip.y * down + strip.x * across + strip.channel * raster.channel_stride;
    Values<Word> words = {};
    EACH(p, STRIP) EACH(c, LANES) {
        if (p < strip.rows && c < strip.lanes)
            words[p][c] = at<const Word>(raster.address)[first + p * down + c * raster.channel_stride];
    }
    Word* out = at<Word>(images[row].out);
    Places(strip, images[row], channels, channels_first).write(words, [=](i64 index, Word word) { out[index] = word; });
}
