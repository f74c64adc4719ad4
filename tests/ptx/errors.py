class PtxError(AssertionError):
    """The kernel did what a GPU would fault, hang or race on."""
