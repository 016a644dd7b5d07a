"""The steps of a plan, as every back end reads them: a float64 table of (samples, steps, columns).

To find an output pixel, a back end walks from the last step to the first. Each WARP maps the position to its own
input, and a WARP's border or an ERASE may stop the walk with a fill. The value, from the fill or the source, then goes
forward through the value steps that follow. At most one WARP has a filter, and that one weighs several positions.
Positions are continuous (y, x), with the centre of pixel 0 at 0.5.
"""

# Column OPERATION. A and B are numbers for each channel.
NOTHING = 0
WARP = 1
ERASE = 2  # A inside the rectangle
NOISE = 3  # standard normal noise inside the rectangle, seeded by A and the pixel's place in the pass's output
SHIFT_SCALE = 4  # (x - A) * B
CLIP = 5  # to A..B; NaN stays
FILL_NAN = 6  # A where NaN
VALID = 7  # 0 where NaN, else 1
SIGNED_LOG = 8  # sign(x) * log(1 + |x| * A)
ASINH = 9  # asinh(x * A)
SATURATION = 10  # grey + (x - grey) * A, on three channels
CONTRAST = 11  # B + (x - B) * A; the back end sets B to the mean grey of the pass's whole source image
HUE = 12  # add A turns to the hue, on three channels
ROUND = 13  # to the nearest integer, ties to even

# Columns
OPERATION = 0
MATRIX = 1  # six: input y = m0 * y + m1 * x + m2, input x = m3 * y + m4 * x + m5
RECTANGLE = 7  # four: top, left, bottom, right. For a WARP, the window of its input that may be seen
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
