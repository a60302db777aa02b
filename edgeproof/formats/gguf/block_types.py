"""llama.cpp's block types as layouts, and how fast each is."""

from edgeproof.quantize.layout import Layout, Seconds

UNEVEN_STEPS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Q4_0 = Layout(bits=4, groups=(32,), scale_type="float16", signed=True)
Q5_0 = Q4_0.but(bits=5)
Q8_0 = Q4_0.but(bits=8, signed=False)
Q6_K = Q4_0.but(bits=6, groups=(16,), block=256)
Q3_K = Q6_K.but(bits=3, block_bits=6)
Q4_K = Q4_0.but(signed=False, block=256, block_bits=6, offsets=True)
Q5_K = Q4_K.but(bits=5)
IQ4_NL = Q4_0.but(codebook=UNEVEN_STEPS)
IQ4_XS = IQ4_NL.but(block=256, block_bits=6)

NAMES = {
    Q3_K: "Q3_K",
    IQ4_XS: "IQ4_XS",
    Q4_0: "Q4_0",
    IQ4_NL: "IQ4_NL",
    Q4_K: "Q4_K",
    Q5_0: "Q5_0",
    Q5_K: "Q5_K",
    Q6_K: "Q6_K",
    Q8_0: "Q8_0",
}
"""Narrowest first. llama.cpp rounds a matrix's input in its type's blocks, of 32 or 256."""

WITHOUT_KERNEL = 2.45
"""A prompt's time in a type that has no kernel for whole matrices. On ARM, three have none."""
SECONDS = {
    Q3_K: Seconds(WITHOUT_KERNEL, 1.4),
    IQ4_XS: Seconds(WITHOUT_KERNEL, 1.45),
    Q4_0: Seconds(1, 1),
    IQ4_NL: Seconds(1.05, 1.15),
    Q4_K: Seconds(1.25, 1),
    Q5_0: Seconds(WITHOUT_KERNEL, 1.75),
    Q5_K: Seconds(0.9, 1.5),
    Q6_K: Seconds(1.05, 1.5),
    Q8_0: Seconds(2, 1.55),
}
"""For a weight, beside `Q4_0`, in the pinned llama.cpp on one core with AVX-512."""
