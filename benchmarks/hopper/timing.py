"""Device time: the median of CUDA-graph replays, over copies of the weights that together exceed L2."""

import statistics
import time

import torch

ROTATED_BYTES = 200_000_000
REPLAYS = 9
WARM_UP_SECONDS = 0.002
REST_SECONDS = 0.12
ROUNDS = 3  # through all copies, in one replay


def copies_of(size_bytes):
    return min(max(2, -(-ROTATED_BYTES // size_bytes)), 128)


def microseconds(calls):
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls * ROUNDS:
            call()
    # Each contender starts from the same temperature, and after the driver has cleared the memory that capture freed.
    time.sleep(REST_SECONDS)
    warm_until = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_until:  # clocks take a moment to rise
        graph.replay()
        torch.cuda.synchronize()
    samples = []
    for _ in range(REPLAYS):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record()
        graph.replay()
        after.record()
        after.synchronize()
        samples.append(before.elapsed_time(after) * 1000 / (ROUNDS * len(calls)))
    return statistics.median(samples)
