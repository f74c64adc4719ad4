"""Ways for a kernel to get by with its registers. None changes a result, and each is taken only if it saves spills."""

from enum import Flag, auto


class Economy(Flag):
    NONE = 0
    MORE_REGISTERS = auto()  # from the waves that only copy
    LATE_INDICES = auto()  # what only the epilogue needs is worked out after the K loop
    SHORT_LOOKAHEAD = auto()  # fewer operands are read ahead of their multiplies


# The harmless first. ptxas's allocation is too erratic to foresee which will do.
ECONOMIES = (
    Economy.NONE,
    Economy.MORE_REGISTERS,
    Economy.MORE_REGISTERS | Economy.LATE_INDICES,
    Economy.MORE_REGISTERS | Economy.LATE_INDICES | Economy.SHORT_LOOKAHEAD,
)
