"""What the emulator raises."""

from roller.ops.errors import RollerError


class EmulatorError(RollerError):
    """A kernel did something illegal, or something that the emulator does not model."""


class Fault(EmulatorError):
    """Raised inside an instruction; the scheduler adds which instruction it was and where it ran."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row  # the culprit's position among the waves that ran the instruction
