"""The rules for tensors of row indices, which both a launch and the reference enforce."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import operations as ops
from .errors import RollerError


def checked(op: ops.Operation, name: str, values: Any, rows: int) -> NDArray[np.int64]:
    """A Gather's or a store's indices, or a grouped product's offsets, into so many rows."""
    indices = np.asarray(values).astype(np.int64).ravel()
    if isinstance(op, ops.T_Mul):
        if indices[0] != 0 or indices[-1] != rows or (np.diff(indices) < 0).any():
            raise RollerError(f"the offsets in {name} must rise from 0 to the {rows} rows, but are {indices}")
    elif (outside := indices[(indices < 0) | (indices >= rows)]).size:
        raise RollerError(f"{name} holds the index {outside[0]}, but rows run from 0 to {rows - 1}")
    elif isinstance(op, ops.Store) and (found := np.unique_counts(indices)).counts.max(initial=0) > 1:
        repeated = found.values[found.counts.argmax()]
        raise RollerError(f"{name} holds the index {repeated} more than once, and a scatter would lose rows")
    return indices
