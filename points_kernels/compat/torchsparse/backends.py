"""Speed settings. They may be assigned, and have no effect."""

benchmark = False
allow_tf32 = True
allow_fp16 = True
hash_rsv_ratio = 2
