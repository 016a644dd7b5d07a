// Regions of JPEGs from their seek points, in the integer arithmetic of `indexers.codecs.jpeg`, which is libjpeg's.
// The four kernels run in this order, with a `Task` of `jpeg_tasks.py` for each picture. A picture that is unsound, or
// whose values overflow, gets its flag set and is left to the CPU.

namespace jpeg {

constexpr int POINTS_AT = 16, DC_BITS = 11, DC_BIAS = 1024, RST0 = 0xD0;  // as in points.py
constexpr int CONSTANT_BITS = 13, SPARE_BITS = 2, LARGEST = 1 << 13;      // as in transform.py

// An entry is a code's length << 8 | its symbol, or 0 if the code is longer than QUICK_BITS.
struct Huffman {
    u16 quick[1 << QUICK_BITS];
    int limits[16];   // by length - 1: the first 16 bits that start a longer code
    int offsets[16];  // by length - 1: from a code to its symbol in the file
};

struct alignas(16) Words {
    u32 word[4];
};

// 64 values of 16 bits, in zigzag order. Its pixels replace them, in rows of 8 bytes.
struct Block {
    Words words[8];
};

struct Tables {
    Block quantisers[3];
    Huffman huffman[6];  // for DC and for AC, in pairs
};
static_assert(sizeof(Tables) == TABLE_BYTES && sizeof(Block) == BLOCK_BYTES);

INLINE int component_of(int block, int luma_blocks, int chroma_blocks) {
    return (block >= luma_blocks) + (block >= luma_blocks + chroma_blocks);
}

// A thread for each entry of a picture's Huffman tables. The first threads also copy its quantisers.
__global__ void build_tables(const Task* tasks, i64 count, Tables* tables, u8* flags) {
    const int row = own_row();
    if (row >= count) return;
    const auto& header = tasks[row].header;
    const u8* file = at<const u8>(tasks[row].address);
    ACROSS(i, 2 * tasks[row].pairs << QUICK_BITS) {
        const int number = int(i >> QUICK_BITS), bits = int(i) & ((1 << QUICK_BITS) - 1);
        const int counts_at = int(header.huffman_at[number]), symbols_at = counts_at + 16;
        Huffman& table = tables[row].huffman[number];
        int entry = 0, code = 0, codes = 0;
        bool sound = true;
        for (int length = 1; length <= 16; ++length) {
            const int many = file[counts_at + length - 1], place = (bits << (16 - QUICK_BITS) >> (16 - length)) - code;
            if (length <= QUICK_BITS && place >= 0 && place < many)
                entry = length << 8 | file[symbols_at + codes + place];
            if (bits == length) {
                table.limits[length - 1] = (code + many) << (16 - length);
                table.offsets[length - 1] = symbols_at + codes - code;
            }
            sound &= code + many < 1 << length;
            code = (code + many) << 1, codes += many;
        }
        table.quick[bits] = u16(entry);
        if (!sound || (number % 2 == 0 && bits < codes && file[symbols_at + bits] > 15)) flags[row] = 1;

        if (i < 64 * header.components) {
            const u8* steps = file + header.quantiser_at[i / 64];
            const int k = int(i % 64), step = steps[0] >> 4 ? steps[1 + 2 * k] << 8 | steps[2 + 2 * k] : steps[1 + k];
            reinterpret_cast<u16*>(tables[row].quantisers)[i] = u16(step);
        }
    }
}

// The bits between two positions in a file, highest first, without the zero that follows each 0xFF.
// At a marker and at its end it gives zeros. It loads no byte beyond the one after its end.
class Stream {
  public:
    INLINE Stream(i64 address, u32 start, u32 stop)
        : file(at<const u8>(address - address % 4)), next(u32(address % 4) + start / 8),
          end(u32(address % 4) + (stop + 7) / 8), spare(-stop % 8) {
        fill();
        drop(start % 8);
    }

    // The next 32 bits, which hold any code and its value.
    INLINE u32 peek() {
        fill();
        return u32(window >> 32);
    }

    INLINE void drop(int count) { window <<= count, held -= count; }

    // Step over the rest of a byte and a marker, and tell whether just these came next.
    INLINE bool restart(int marker) {
        fill();
        if (held < 0 || held >= 8) return false;
        while (next < end && file[next] == 0xFF) ++next;
        window = 0, held = 0;
        return next < end && file[next++] == marker;
    }

    INLINE bool is_overrun() const { return held < (next >= end ? int(spare) : 0); }

    INLINE bool is_used_up() {
        fill();
        return next >= end && held == int(spare);
    }

  private:
    const u8* file;  // aligned, so that `next` shows where a word starts
    u32 next, end, spare;
    u64 window = 0;
    int held = 0;  // below zero once more were taken than there are

    INLINE void fill() {
        while (held < 32 && next < end) {
            if (next % 4 == 0 && next + 4 <= end) {
                const u32 word = __byte_perm(*reinterpret_cast<const u32*>(file + next), 0, 0x0123);
                if (!((~word - 0x01010101) & word & 0x80808080)) {  // none of its bytes is 0xFF
                    window |= u64(word) << (32 - held);
                    next += 4, held += 32;
                    return;
                }
            }
            do {
                const u32 byte = file[next];
                if (byte == 0xFF && file[next + 1]) return;
                window |= u64(byte) << (56 - held);
                next += 1 + (byte == 0xFF), held += 8;
            } while (next % 4 && next < end && held <= 56);
        }
    }
};

// A word of an entry, as indexers/codecs/jpeg/points.py describes it.
struct Point {
    u32 position;
    int first, second, third;  // the components' DC predictors

    INLINE Point(const Task& task, int number) {
        const u8* bytes = at<const u8>(task.entry_address) + POINTS_AT + 8 * i64(number);
        u64 word = 0;
        EACH(k, 8) word = word << 8 | bytes[k];
        const auto predictor = [=](int c) { return int(word >> DC_BITS * c) & (2 * DC_BIAS - 1); };
        position = u32(word >> 3 * DC_BITS);
        first = predictor(0) - DC_BIAS, second = predictor(1) - DC_BIAS, third = predictor(2) - DC_BIAS;
    }
};

// The entry for the code at the top of `bits`, or 0 if they start with no code.
INLINE int look_up(const Huffman& table, u32 bits, const u8* file) {
    if (const int entry = table.quick[bits >> (32 - QUICK_BITS)]) return entry;
    _Pragma("unroll 1") for (int length = QUICK_BITS + 1; length <= 16; ++length) {
        if (int(bits >> 16) < table.limits[length - 1])
            return length << 8 | file[table.offsets[length - 1] + int(bits >> (32 - length))];
    }
    return 0;
}

// Decode from one point to the next, or to the region's last MCU, and tell whether all was sound.
// A turn takes one code of either kind. With a loop for each block, a warp would wait for its longest one every time.
INLINE bool read_run(const Task& task, const Tables& tables, int run, short* values) {
    const auto& header = task.header;
    const int stride = int(task.stride), columns = int(header.columns), interval = int(header.interval);
    const int left = int(task.planes.left), right = int(task.planes.right), blocks = int(header.blocks);
    const int luma_blocks = int(header.across[0] * header.down[0]), chroma_blocks = (blocks - luma_blocks) / 2;
    const int line = run / int(task.runs_across), place = left / stride + run % int(task.runs_across);
    const int row = int(task.planes.top) + line, number = row * ((columns + stride - 1) / stride) + place;
    const int start = place * stride, stop = least(start + stride, columns), last_pair = int(task.pairs) - 1;

    Point point(task, number);
    const Point next_point(task, number + 1);
    if (point.position > next_point.position || next_point.position / 8 + 2 > task.nbytes) return false;
    Stream stream(task.address, point.position, next_point.position);
    const u8* file = at<const u8>(task.address);

    // `to` and `end` count blocks, as `values` holds them. Those before `first` lie to the left of the region.
    const int first = line * (right - left) * blocks, end = first + (least(stop, right) - left) * blocks;
    int to = first + (start - left) * blocks;
    const int mcu = row * columns + start;
    int restarts = interval ? most(mcu - 1, 0) / interval : 0;
    int restart_at = interval ? to + ((restarts + 1) * interval - mcu) * blocks : end;
    int block = 0, component = 0, passed = 0;  // within the MCU, and the coefficients of the block
    const Huffman* table = tables.huffman;
    while (to < end) {
        if (to == restart_at) {
            if (!stream.restart(RST0 + restarts++ % 8)) return false;
            point.first = point.second = point.third = 0, restart_at += interval * blocks;
        }
        const u32 bits = stream.peek();
        const int entry = look_up(table[passed > 0], bits, file), length = entry >> 8, size = entry & 15;
        const int raw = int(bits << length >> 16 >> (16 - size));
        int value = 2 * raw >> size ? raw : raw + 1 - (1 << size);
        stream.drop(length + size);
        if (passed == 0) {
            value += component == 0 ? point.first : component == 1 ? point.second : point.third;
            point.first = component == 0 ? value : point.first;
            point.second = component == 1 ? value : point.second;
            point.third = component == 2 ? value : point.third;
        }
        if (!entry || value <= -32768 || value >= 32768) return false;
        const int zeros = entry >> 4 & 15;
        passed = size || zeros == 15 || passed == 0 ? least(passed + zeros + 1, 64) : 64;
        if (value && to >= first) values[64 * i64(to) + passed - 1] = short(value);
        if (passed == 64) {
            passed = 0, ++to, block = block + 1 < blocks ? block + 1 : 0;
            component = component_of(block, luma_blocks, chroma_blocks);
            table = tables.huffman + 2 * least(component, last_pair);
        }
    }
    if (right < stop) return !stream.is_overrun();
    // The CPU goes on from here without a look at the next point, so the two agree only if that point is right.
    return stream.is_used_up() && point.first == next_point.first && point.second == next_point.second &&
           point.third == next_point.third;
}

// A thread for each run. It stores only the coefficients that are not zero, so the blocks must have been cleared.
__global__ void read_runs(const Task* tasks, i64 count, const Tables* tables, Block* blocks, u8* flags) {
    const int row = own_row();
    if (row >= count) return;
    ACROSS(run, tasks[row].runs) {
        short* values = reinterpret_cast<short*>(blocks + tasks[row].first_block);
        if (!read_run(tasks[row], tables[row], int(run), values)) flags[row] = 1;
    }
}

INLINE constexpr int zigzag(int y, int x) {
    const bool is_late = y + x > 7;  // the second half mirrors the first
    const int row = is_late ? 7 - y : y, column = is_late ? 7 - x : x, diagonal = row + column;
    const int place = diagonal * (diagonal + 1) / 2 + (diagonal % 2 ? row : column);
    return is_late ? 63 - place : place;
}

// Turn 8 coefficients into `size` samples, divided by 2^shift, with `centre` added. It is `_pass` of transform.py.
// The sums are unsigned, so that they may overflow.
template <int size> INLINE void transform(const u32 (&x)[8], int shift, u32 centre, int (&samples)[8]) {
    constexpr int extra_bits = size == 4 ? 1 : size == 2 ? 2 : 0;
    shift += extra_bits;
    const u32 mean = (x[0] << (CONSTANT_BITS + extra_bits)) + ((2 * centre + 1) << (shift - 1));
    const auto put = [&](int k, u32 even, int a, int b, int c, int d) {
        const u32 odd = x[1] * a + x[3] * b + x[5] * c + x[7] * d;
        samples[k] = int(even + odd) >> shift, samples[size - 1 - k] = int(even - odd) >> shift;
    };
    if constexpr (size == 1) {
        samples[0] = int(mean) >> shift;
    } else if constexpr (size == 2) {
        put(0, mean, 29692, -10426, 6967, -5906);
    } else if constexpr (size == 4) {
        const u32 turned = x[2] * 15137 - x[6] * 6270;
        put(0, mean + turned, 20995, 7373, -4926, -4176);
        put(1, mean - turned, 8697, -17799, 11893, -1730);
    } else {
        const u32 middle = x[4] << CONSTANT_BITS;
        const u32 outer = x[2] * 10703 + x[6] * 4433, inner = x[2] * 4433 - x[6] * 10704;
        put(0, mean + middle + outer, 11363, 9633, 6437, 2260);
        put(1, mean - middle + inner, 9633, -2259, -11362, -6436);
        put(2, mean - middle - inner, 6437, -11362, 2261, 9633);
        put(3, mean + middle - outer, 2260, -6436, 9633, -11363);
    }
}

// Replace a block by `size` rows of as many pixels. False if its values are more than a picture can have.
template <int size> INLINE bool draw_block(Block& block, const Block& quantiser) {
    u32 values[64];
    EACH(i, 8) {
        const Words coefficients = block.words[i], steps = quantiser.words[i];
        EACH(k, 8) {
            const int shift = k % 2 * 16;
            values[8 * i + k] = u32(short((coefficients.word[k / 2] >> shift) * (steps.word[k / 2] >> shift)));
        }
    }
    u32 rows[8][8], reach = 0;
    EACH(x, 8) {
        u32 column[8];
        int samples[8];
        EACH(y, 8) column[y] = values[zigzag(y, x)];
        transform<size>(column, CONSTANT_BITS - SPARE_BITS, 0, samples);
        EACH(y, size) rows[y][x] = u32(samples[y]), reach |= rows[y][x] + LARGEST;
    }
    EACH(pair, (size + 1) / 2) {
        Words pixels = {};
        EACH(y, least(size, 2)) {
            int samples[8];
            transform<size>(rows[2 * pair + y], CONSTANT_BITS + SPARE_BITS + 3, 128, samples);
            EACH(x, size) pixels.word[2 * y + x / 4] |= u32(clamped(samples[x], 0, 255)) << x % 4 * 8;
        }
        block.words[pair] = pixels;
    }
    return reach < 2 * LARGEST;
}

// A thread for each block, with all of its values in registers.
__global__ void draw_blocks(const Task* tasks, i64 count, const Tables* tables, Block* blocks, u8* flags) {
    const int row = own_row();
    if (row >= count) return;
    const Task& task = tasks[row];
    ACROSS(i, task.blocks) {
        const int in_mcu = int(task.header.blocks), luma_blocks = int(task.header.across[0] * task.header.down[0]);
        const int component = component_of(u32(i) % in_mcu, luma_blocks, (in_mcu - luma_blocks) / 2);
        const int size = int(task.planes.block_size[component]);
        Block& block = blocks[task.first_block + i];
        const Block& quantiser = tables[row].quantisers[component];
        const bool sound = size == 8   ? draw_block<8>(block, quantiser)
                           : size == 4 ? draw_block<4>(block, quantiser)
                           : size == 2 ? draw_block<2>(block, quantiser)
                                       : draw_block<1>(block, quantiser);
        if (!sound) flags[row] = 1;
    }
}

// Where a component's samples lie among a picture's blocks. An offset is that of a row plus that of a column.
class Plane {
  public:
    INLINE Plane(const Task& task, int component)
        : bits(31 - __clz(int(task.planes.block_size[component]))), across(int(task.header.across[component])),
          down(int(task.header.down[component])), blocks(int(task.header.blocks)), top(int(task.planes.top)),
          left(int(task.planes.left)), columns(int(task.planes.right) - left) {}

    INLINE u32 row(int y) const {
        const int block = y >> bits, mcus = ((block >> (down - 1)) - top) * columns;
        return u32(mcus * blocks + (block & (down - 1)) * across) * BLOCK_BYTES + (y - (block << bits)) * 8;
    }

    INLINE u32 column(int x) const {
        const int block = x >> bits, mcus = (block >> (across - 1)) - left;
        return u32(mcus * blocks + (block & (across - 1))) * BLOCK_BYTES + x - (block << bits);
    }

    INLINE u32 nbytes() const { return across * down * BLOCK_BYTES; }  // in an MCU

  private:
    int bits, across, down, blocks, top, left, columns;  // `across` and `down` are 1 or 2
};

// The other sample that a pixel takes halved chroma from. Chroma repeats beyond the picture's edges.
INLINE int farther(int pixel, int length) { return clamped(pixel / 2 + pixel % 2 * 2 - 1, 0, (length - 1) / 2); }

// A thread for each column of up to PAINTED_ROWS pixels: upsampling and colour, as in colour.py, and any EXIF turn.
__global__ void paint(const Task* tasks, i64 count, const Block* blocks, i64 channels, u8* out) {
    if (own_row() >= count) return;
    const Task& task = tasks[own_row()];
    const auto& planes = task.planes;
    ACROSS(i, task.strips) {
        const bool is_grey = task.header.components == 1, wide = planes.wide, tall = planes.tall;
        const bool smooth = planes.smooth && (wide || tall);
        const Plane luma(task, 0), chroma(task, is_grey ? 0 : 1);
        const int first = u32(i) / u32(task.width) * PAINTED_ROWS, column = u32(i) % u32(task.width);
        const int x = int(task.left) + column, height = int(planes.height);
        const u8* samples = reinterpret_cast<const u8*>(blocks + task.first_block);
        const u32 own = luma.column(x), near = luma.nbytes() + chroma.column(x >> wide);
        const u32 far = wide && smooth ? luma.nbytes() + chroma.column(farther(x, int(planes.width))) : near;
        const int top = int(task.top) + first, bottom = top + least(PAINTED_ROWS, int(task.height) - first);
        const i64 down = task.down;
        i64 to = task.corner + first * down + column * task.across;
        _Pragma("unroll 1") for (int y = top; y < bottom; ++y, to += down) {
            const int grey = samples[luma.row(y) + own];
            int cb = 0, cr = 0;
            if (!is_grey) {
                const u32 near_row = chroma.row(y >> tall);
                const u32 far_row = tall && smooth ? chroma.row(farther(y, height)) : near_row;
                const int rounding = wide && tall ? 8 - x % 2 : 4 + 4 * ((wide ? x : y) % 2);
                const auto upsampled = [&](const u8* plane) -> int {
                    const int nearest = plane[near_row + near];
                    if (!smooth) return nearest;
                    const int beside = plane[near_row + far] + plane[far_row + near];
                    return (9 * nearest + 3 * beside + plane[far_row + far] + rounding) >> 4;
                };
                cb = upsampled(samples) - 128, cr = upsampled(samples + chroma.nbytes()) - 128;
            }
            out[to] = u8(clamped(grey + ((91881 * cr + 32768) >> 16), 0, 255));
            if (channels == 1) continue;
            out[to + 1] = u8(clamped(grey + ((32768 - 22554 * cb - 46802 * cr) >> 16), 0, 255));
            out[to + 2] = u8(clamped(grey + ((116130 * cb + 32768) >> 16), 0, 255));
        }
    }
}

}  // namespace jpeg
