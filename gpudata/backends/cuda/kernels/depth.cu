// Resampling along the depth of volumes, which lie as (channels, depth, pixels).

struct Volume {
    i64 source, out, depth, new_depth, pixels;
};

// `firsts` and `weights` are those of `gpudata.plans.depth.Taps`, with room for `deepest` planes of `taps` weights.
template <class Real>
__global__ void weigh_planes(
    const Volume* volumes, i64 count, i64 channels, const i64* firsts, const double* weights, i64 deepest, i64 taps
) {
    if (own_row() >= count) return;
    const Volume volume = volumes[own_row()];
    ACROSS(i, channels * volume.new_depth * volume.pixels) {
        const i64 plane = i / volume.pixels, channel = plane / volume.new_depth;
        const i64 entry = own_row() * deepest + plane - channel * volume.new_depth;
        const i64 first = (channel * volume.depth + firsts[entry] - plane) * volume.pixels + i;
        Real sum = 0;
        for (i64 tap = 0; tap < taps; ++tap) {
            const double weight = weights[entry * taps + tap];
            if (weight != 0) sum += Real(weight) * at<const Real>(volume.source)[first + tap * volume.pixels];
        }
        at<Real>(volume.out)[i] = sum;
    }
}
