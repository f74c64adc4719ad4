"""M, N and K that no default was fitted to."""

SIZES = {"small": (40, 520, 416), "large": (3000, 5248, 4160), "tenfold": (16384, 20480, 16384)}
