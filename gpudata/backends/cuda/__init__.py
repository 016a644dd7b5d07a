"""The CUDA back end: threads fill pinned memory, one copy takes that to the GPU, and kernels do the rest there.

Ops are planned on the host, exactly as for the CPU. Then a batch goes through these modules:

- `fetching` reads the regions that the plans need into a *slot* of `memory`, which is pinned memory with a twin on the
  GPU. npy, FITS and JPEG stay as they are stored, for the GPU to decode (`jpeg`, `nvjpeg`).
- `launcher` notes down the kernels of each pass, and puts their tables into the same slot.
- `schedule` queues the slot's copy on the copy stream, and the noted kernels after it on the compute stream.
- `handover` gives the results to the user's framework without a copy. Their memory returns to the pool in `memory` when
  the last view dies, and is written again only after the work that the user had queued by then.

The host waits on events only, and never for the whole device. So it frees no memory before `close()`, since freeing
would. A worker waits to reuse a slot, to read the flags that report damaged Rice tiles and JPEGs, and for JAX or
TensorFlow to finish with memory that it is about to write. The other workers go on meanwhile.

`opening` finds the GPU, and `selfcheck` compares it with the CPU before it is used. `sources` puts together the text of
`kernels/`, and `device` has CuPy compile each kernel when it is first used.

Order, draws, copied pixels and our decoders' pixels equal the CPU's. Filters add up their terms in another order, so
their results differ by up to 2e-5 of the largest value, and an integer may round the other way. Arithmetic flushes
float32 values below 1.2e-38 to zero.
"""
