"""Times Roller and its peers in one run, checks each result first, and prints ratios."""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

import torch
import triton

from benchmarks.hopper import composed, contenders, suites, triton_kernels
from benchmarks.hopper.problems import Problem
from benchmarks.hopper.timing import Timer, by_turns, copies_of, microseconds


def checked(problem, name, calls):
    problem.check(calls[0](), name)
    return Timer(calls)


def reading_time(problem):
    """Of a kernel that only reads the weights and their scales."""
    weights = problem.weights[0]
    words = (weights.data.nbytes + weights.scales.nbytes) // 4
    buffers = [torch.randint(2**30, (words,), dtype=torch.int32, device="cuda") for _ in range(copies_of(4 * words))]
    out = torch.empty(1056, dtype=torch.int32, device="cuda")
    launches = ((workgroups, step) for workgroups in (528, 1056) for step in (1024, 4096))
    return min(
        microseconds([lambda x=x, how=how: triton_kernels.only_read(x, out, *how) for x in buffers]) for how in launches
    )


def measure(case, peers):
    problem = Problem(case.kinds, case.shape, case.spread)
    offers = {name: contenders.PEERS[name](problem) for name in peers if name not in case.skipped}
    timers = {name: checked(problem, name, calls) for name, calls in offers.items() if calls}
    theirs = {name: timer.microseconds() for name, timer in timers.items()}
    best = min(theirs, key=theirs.get)
    ours = {form: checked(problem, "Roller", contenders.ours(problem, form)).microseconds() for form in case.forms}
    ours["prepared"], theirs[best] = by_turns(checked(problem, "Roller", contenders.ours(problem)), timers[best])
    best = min(theirs, key=theirs.get)
    row = {**case._asdict(), "roller": ours, "peers": theirs, "best": best, "ratio": theirs[best] / ours["prepared"]}
    notes = [f"{name} {time:.1f}" for name, time in (theirs | ours).items() if name != "prepared"]
    if case.reads:
        row["reading"] = round(reading_time(problem), 1)
        notes.append(f"only reading {row['reading']}")
    verdict = f"{row['ratio']:.2f}x ({'meets' if row['ratio'] >= case.must else 'BELOW'} {case.must})"
    label = f"{' x '.join(case.kinds):13} {'x'.join(map(str, case.shape)):17}" + f" spread {case.spread}" * bool(
        case.spread
    )
    print(f"{label} {ours['prepared']:7.1f} us {verdict}  {', '.join(notes)}", flush=True)
    return row


def main():
    others = {"epilogues": composed.epilogues, "grouped": composed.grouped, "last-wave": composed.last_wave}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*suites.SUITES, *others])
    parser.add_argument("--peers", nargs="+", choices=contenders.PEERS, default=list(contenders.PEERS))
    parser.add_argument("--json", type=Path, help="also write the figures here, for benchmarks.hopper.plot")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    results = {}
    for name in options.suites:
        if name in others:
            others[name]()
            continue
        results[name] = rows = [measure(case, options.peers) for case in suites.SUITES[name]]
        print(f"{name}: geometric mean {geometric_mean(row['ratio'] for row in rows):.2f}x")
        if options.json:
            options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
