"""Generated pictures take every path that a JPEG decoder has for real ones."""

import simplejpeg

from gpudata.benchmarking.defaults import sample_jpegs


def test_sample_pictures_are_of_full_colour_subsampled_and_grey() -> None:
    assert {simplejpeg.decode_jpeg_header(jpeg)[3] for jpeg in sample_jpegs(4)} == {"444", "420", "Gray"}
