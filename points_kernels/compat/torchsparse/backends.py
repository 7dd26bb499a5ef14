"""Settings, which may be assigned at any time."""

allow_tf32 = True
"""Whether a GPU may multiply float32 in TF32."""

# Speed settings, which have no effect.
benchmark = False
allow_fp16 = True
hash_rsv_ratio = 2
