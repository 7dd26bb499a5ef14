"""A speed setting. It may be assigned, and has no effect."""

benchmark = False
