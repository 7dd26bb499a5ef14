"""Settings, which may be assigned at any time."""

SPCONV_ALLOW_TF32 = False
"""Whether a GPU may multiply float32 in TF32."""

SPCONV_USE_DIRECT_TABLE = True
"""A speed setting, which has no effect."""

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
"""These two tell a loader that weights are `[Cout, *kernel_size, Cin]`. Assigning them has no effect."""
