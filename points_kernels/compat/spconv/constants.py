"""A speed setting. It may be assigned, and has no effect."""

SPCONV_USE_DIRECT_TABLE = True
