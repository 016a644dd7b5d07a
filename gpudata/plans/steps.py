"""The steps of a plan, as every back end reads them: a float64 table of (samples, steps, columns).

A sample's steps run in *stages*, each from the result of the one before. A step that looks at several pixels begins
one: a WARP with a filter, a step with a margin, or one that needs a statistic. Most samples have a single stage.

To find a pixel of a stage's output, a back end walks from its last step to its first. Each WARP maps the position to
its own input, and a WARP's border or an ERASE may stop the walk with a fill. The value, from the fill or the input,
then goes forward through the value steps that follow. Positions are continuous (y, x), and pixel 0 is around 0.5.
"""

# Column OPERATION. A and B are numbers for each channel.
NOTHING = 0
WARP = 1
ERASE = 2  # A inside the rectangle
NOISE = 3  # standard normal noise inside the rectangle, seeded by A and the pixel's place in the stage's output
SHIFT_SCALE = 4  # (x - A) * B
CLIP = 5  # to A..B; NaN stays
FILL_NAN = 6  # A where NaN
VALID = 7  # 0 where NaN, else 1
SIGNED_LOG = 8  # sign(x) * log(1 + |x| * A), or x where A is 0
ASINH = 9  # asinh(x * A), or x where A is 0
SATURATION = 10  # grey + (x - grey) * A, on three channels
HUE = 11  # add A turns to the hue, on three channels
ROUND = 12  # to the nearest integer, ties to even
FLOOR = 13  # down to a multiple of A
SOLARIZE = 14  # B - x where x >= A
GAMMA = 15  # sign(x) * B * (|x| / B) ** A
GRAIN = 16  # x + A * noise, seeded by B as NOISE is by A. SUPPORT says how many channels have noise of their own
LOOK_UP = 17  # B * levels[x * A], in a table of LEVELS levels for each pair

# Steps with a margin, of SUPPORT pixels along y and x. They change their stage's input before it is sampled.
FIRST_WITH_MARGIN = BLUR = 32  # by a Gaussian with the deviation A, mirrored at the edges
SHARPEN = 33  # s + (x - s) * A, where s is x smoothed, and rounded if B. The outermost pixels stay

# Steps that need a statistic of their stage's whole input, without its NaN. The back end puts that into the step, and
# then runs it as a value step. They have a pair for each channel that is to be measured.
FIRST_WITH_STATISTIC = CONTRAST = 48  # B + (x - B) * A. B becomes the mean grey: of greys rounded down, if it was 1
STRETCH = 49  # (x - A) / B. They become what takes the channel's range to 0..B
EQUALIZE = 50  # a LOOK_UP in the levels that flatten the channel's histogram
WITHIN = 51  # no change. The next CLIP is dropped unless all values are within A..B
LEVELS = 256

# Columns
OPERATION = 0
MATRIX = 1  # six: input y = m0 * y + m1 * x + m2, input x = m3 * y + m4 * x + m5
LEVELS_AT = 1  # in place of a matrix: the address of a LOOK_UP's levels, as int32 for one channel after another
RECTANGLE = 7  # four: top, left, bottom, right. Unless it erases, the window of the step's input that may be seen
BORDER = 11
FILTER = 12
SUPPORT = 13  # two: how far the filter is stretched along the input's y and x
CHANNELS = 15  # how many pairs follow: one for all channels, or one each
PAIRS = 16  # A and B of channel 0, of channel 1, and so on

# Column BORDER: what a position outside the window gives
EDGE = 0
FILL = 1  # A
REFLECT = 2  # mirrored about the centre of the outermost pixel
SYMMETRIC = 3  # mirrored about the window's edge

# Column FILTER. A filter's weights cover the window only, and add up to 1. Weights within ZERO_WEIGHT of zero are
# left out, so that NaN spreads no further than its weight does.
CONTINUOUS = 0  # the position goes on as it is
NEAREST = 1  # the position moves to the centre of its pixel
BOX = 2
BILINEAR = 3
BICUBIC = 4
FILTER_RADII = (0.0, 0.0, 0.5, 1.0, 2.0)
ZERO_WEIGHT = 1e-7

GREY_WEIGHTS = (0.2989, 0.587, 0.114)  # torchvision's
