"""Device time: the median of CUDA-graph replays, over copies of the weights that together exceed L2."""

import statistics
import time

import torch

ROTATED_BYTES = 200_000_000
REPLAYS = 9
WARM_UP_SECONDS = 0.002
REST_SECONDS = 0.15
TURNS = 3
ROUNDS = 3  # through all copies, in one replay


def copies_of(size_bytes):
    return min(max(2, -(-ROTATED_BYTES // size_bytes)), 128)


class Timer:
    def __init__(self, calls):
        for call in calls:
            call()
        torch.cuda.synchronize()
        self.calls, self.graph = calls, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for call in calls * ROUNDS:
                call()

    def microseconds(self):
        # Each contender starts from the same temperature, and after the driver has cleared what capture freed.
        time.sleep(REST_SECONDS)
        warm_until = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < warm_until:  # clocks take a moment to rise
            self.graph.replay()
            torch.cuda.synchronize()
        samples = []
        for _ in range(REPLAYS):
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before.record()
            self.graph.replay()
            after.record()
            after.synchronize()
            samples.append(before.elapsed_time(after) * 1000 / (ROUNDS * len(self.calls)))
        return statistics.median(samples)


def microseconds(calls):
    return Timer(calls).microseconds()


def by_turns(*timers):
    """Each one's median over a few turns. What ran just before changes the clock of a GPU at its power limit."""
    turns = [[timer.microseconds() for timer in timers] for _ in range(TURNS)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]
