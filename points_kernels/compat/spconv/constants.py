"""Settings, which may be assigned at any time."""

SPCONV_ALLOW_TF32 = False
"""Whether a GPU may multiply float32 in TF32."""

SPCONV_USE_DIRECT_TABLE = True
"""A speed setting, which has no effect."""
