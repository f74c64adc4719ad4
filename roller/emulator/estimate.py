"""Refuses jobs that would keep the emulator busy for hours."""

from roller.emulator.errors import EmulatorError

# Rates for well-tiled kernels on one core, from benchmarks/emulator.py. Poorer kernels take longer.
MULTIPLY_ADDS_PER_SECOND = 1e9
BYTES_PER_SECOND = 5e7
WAVES_PER_SECOND = 1e5
LIMIT_SECONDS = 3600.0


def estimate_seconds(multiply_adds: int = 0, bytes_moved: int = 0, waves: int = 0) -> float:
    """Roughly how long a job takes to emulate."""
    return multiply_adds / MULTIPLY_ADDS_PER_SECOND + bytes_moved / BYTES_PER_SECOND + waves / WAVES_PER_SECOND


def refuse_if_too_long(
    multiply_adds: int = 0, bytes_moved: int = 0, waves: int = 0, limit_seconds: float = LIMIT_SECONDS
) -> None:
    """Raise, with the estimate, if the job would take longer than the limit."""
    seconds = estimate_seconds(multiply_adds, bytes_moved, waves)
    if seconds > limit_seconds:
        raise EmulatorError(
            f"emulating this job would take about {seconds / 3600:.1f} hours, and the limit is "
            f"{limit_seconds / 3600:.1f}: use smaller sizes, or run it on a GPU"
        )
