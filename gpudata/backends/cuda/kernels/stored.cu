// From bytes as files hold them to delivered values. `indexers.codecs.records` says what the records mean.

constexpr u64 NAN_32 = 0x7FC00000, NAN_64 = 0x7FF8000000000000;

INLINE u32 reversed(u32 word) { return __byte_perm(word, 0, 0x0123); }

template <class Real, class Record> INLINE u64 scaled(Real value, const Record& record) {
    return bits_of(value * Real(record.scale) + Real(record.zero));
}

template <class Record> INLINE u64 converted(u64 word, const Record& record) {
    const i64 size = record.itemsize;
    const u64 top_bit = u64(1) << (8 * size - 1);
    if (record.conversion == KEEP) return word;
    if (record.conversion == FLIP_SIGN) return word ^ top_bit;
    if (record.conversion == SCALE_FLOAT)
        return size == 4 ? scaled(__uint_as_float(u32(word)), record) : scaled(__longlong_as_double(word), record);
    if (record.has_blank && (word ^ u64(record.blank)) << (64 - 8 * size) == 0) return size <= 2 ? NAN_32 : NAN_64;
    if (size <= 2) return scaled(float(size == 1 ? int(u8(word)) : int(short(word))), record);
    if (size == 8 && record.scale == 1 && record.zero == 0x1p63) return bits_of(double(word ^ top_bit));
    return scaled(double(sign_extended(word, size)), record);
}

// A region's `offset` is its address. Its target may be the same one, if its values keep their size.
__global__ void unpack(const Region* regions, const i64* targets, i64 count, i64 out_size) {
    if (own_row() >= count) return;
    const Region region = regions[own_row()];
    const i64 target = targets[own_row()], size = region.itemsize;
    ACROSS(i, region.height * region.width * region.channels) {
        u64 word = load_word(region.offset, i, size);
        if (region.swap) word = (u64(reversed(u32(word))) << 32 | reversed(word >> 32)) >> (64 - 8 * size);
        store_word(target, i, out_size, converted(word, region));
    }
}

// The bits between two addresses, highest first. It loads whole aligned words, and none beyond the one at the end.
class Bits {
  public:
    i64 left;  // below zero once more were taken than there are

    INLINE Bits(i64 start, i64 end) : left(8 * (end + start % 4 - start)), next(start - start % 4), end(end) {
        take(8 * int(start % 4));
    }

    INLINE u32 take(int count) {  // at most 32
        fill();
        const u32 bits = u32(window >> 32 >> (32 - count));
        drop(count);
        return bits;
    }

    // How many zeros come before the next one, which is taken too.
    INLINE u64 take_zeros() {
        u64 zeros = 0;
        for (fill(); window >> 32 == 0 && left >= 0; fill()) {
            zeros += 32;
            drop(32);
        }
        const int more = __clz(int(window >> 32 | 1));
        drop(more + 1);
        return zeros + more;
    }

  private:
    i64 next, end;
    u64 window = 0;
    int held = 0;

    INLINE void fill() {
        if (held >= 32) return;
        if (next < end) window |= u64(reversed(*at<const u32>(next))) << (32 - held);
        next += 4, held += 32;
    }

    INLINE void drop(int count) { window <<= count, held -= count, left -= count; }
};

// The standard's random numbers, as one tile steps through them.
class Dither {
  public:
    INLINE Dither(const float* randoms, i64 seed) : randoms(randoms), seed(int(seed)) {}

    INLINE void skip(i64 count) {
        while (count > 0) {
            next();
            const int run = int(least(count - 1, i64(RANDOM_COUNT - place)));
            place += run, count -= run + 1;
        }
    }

    INLINE double next() {
        if (place == RANDOM_COUNT) {
            place = int(randoms[seed] * 500.0f);
            seed = (seed + 1) % RANDOM_COUNT;
        }
        return randoms[place++];
    }

  private:
    const float* randoms;
    int seed, place = RANDOM_COUNT;
};

INLINE u64 stored_value(int integer, double dither, const Tile& tile, const RiceRegion& region) {
    if (region.quantisation == NOT_QUANTISED) return u64(i64(integer));
    if (integer == tile.null) return region.itemsize == 4 ? NAN_32 : NAN_64;
    if (region.quantisation == DITHER_2 && integer == EXACT_ZERO) return 0;
    const double value = (integer - dither + 0.5) * tile.scale + tile.zero;
    return region.itemsize == 4 ? bits_of(float(value)) : bits_of(value);
}

// Decode a tile as far as its region needs it, and tell whether its code is sound.
INLINE bool expand(const Tile& tile, const RiceRegion& region, const float* randoms, i64 target, i64 out_size) {
    if (tile.end - tile.start < region.bytepix || region.block < 1) return false;
    const int width = 8 * int(region.bytepix), code_bits = width == 8 ? 3 : width == 16 ? 4 : 5;
    const int verbatim = width == 8 ? 6 : width == 16 ? 14 : 25;
    const i64 depth = least(tile.depth, region.channels - tile.channel);
    const i64 height = least(tile.height, region.height - tile.top);
    const i64 columns = least(tile.width, region.width - tile.left);
    const i64 needed = ((depth - 1) * tile.height + height - 1) * tile.width + columns;

    Bits bits(tile.start + tile.bit / 8, tile.end);
    Dither dither(randoms, tile.seed);
    if (region.quantisation >= DITHER_1) dither.skip(tile.skipped);
    bits.take(int(tile.bit % 8));
    u32 last = tile.bit ? u32(tile.last) : bits.take(width);
    int split = 0;  // how many low bits are stored plainly
    i64 block_end = 0, channel = tile.channel, y = tile.top, x = tile.left;
    for (i64 index = 0; index < needed; ++index) {
        if (index == block_end) {
            split = int(bits.take(code_bits)) - 1;
            block_end += region.block;
        }
        if (split > verbatim) return false;
        const u64 high = split >= 0 && split < verbatim ? bits.take_zeros() << split : 0;
        const u64 difference = high | bits.take(split == verbatim ? width : most(split, 0));
        if (bits.left < 0) return false;
        last += u32(difference >> 1 ^ -(difference & 1));  // even differences go up, and odd ones down

        const double random = region.quantisation >= DITHER_1 ? dither.next() : 0.5;
        if (channel >= 0 && y >= 0 && y < region.height && x >= 0 && x < region.width) {
            const int integer = width == 8 ? u8(last) : width == 16 ? short(last) : int(last);
            const u64 word = converted(stored_value(integer, random, tile, region), region);
            store_word(target, (channel * region.height + y) * region.width + x, out_size, word);
        }
        if (++x == tile.left + tile.width) {
            x = tile.left;
            if (++y == tile.top + tile.height) y = tile.top, ++channel;
        }
    }
    return needed < tile.depth * tile.height * tile.width || bits.left < 8;
}

// A thread for each tile, whose `start` and `end` are addresses.
__global__ void expand_rice(
    const Tile* tiles, i64 count, const RiceRegion* regions, const i64* targets, i64 out_size, const float* randoms,
    u8* damaged
) {
    ACROSS(k, count) {
        const Tile tile = tiles[k];
        const RiceRegion region = regions[tile.region];
        damaged[k] = !expand(tile, region, randoms, targets[tile.region], out_size);
    }
}
