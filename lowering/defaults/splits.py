"""The ways to share K between workgroups that are worth rating."""

from collections.abc import Iterable, Iterator

from roller.lowering.parameters import Parameters
from roller.lowering.passes.stream_k import splits_k


def with_splits(parameters: Parameters, persistent: bool, counts: Iterable[int] = (2, 4, 8)) -> Iterator[Parameters]:
    if splits_k(parameters) or parameters.number("loop_over_tiles") > 1:
        yield parameters
        return
    yield parameters.completed(persistent=persistent or bool(parameters.num_wgs))
    if (
        parameters.split_k is None
        and parameters.stream_k is None
        and parameters.persistent is None
        and not parameters.num_wgs
    ):
        yield from (parameters.completed(split_k=splits) for splits in counts)
        if not parameters.batch_invariant:
            yield from (parameters.completed(stream_k=mode) for mode in ("two_tile", "last_wave"))
