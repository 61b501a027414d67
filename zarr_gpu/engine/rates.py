"""What the cost models of reads and writes share: measurements on an H100 beside 16 Xeon cores."""

#: Bytes a second: one core's copy, from the page cache or to pinned memory.
COPY_RATE = 5e9
#: The least that a wave takes. A small read on the device takes 2 ms, of which zstd's serial stage is 1.2.
WAVE_SECONDS = 0.8e-3
