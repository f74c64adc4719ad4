"""rocRoller's cases, shrunk until the emulator runs each in a moment."""

import json
from pathlib import Path

_FILE = json.loads((Path(__file__).parents[1] / "data" / "rocroller_cases.json").read_text())
CASES = {case["name"]: _FILE["defaults"] | case for case in _FILE["cases"]}


def shrunk(case):
    """Two tiles by three at most, and enough steps along K to go round the pipeline and into the tail loop."""
    steps = 2 * max(case["unrollK"], 2) + 1
    along_m = max(2, case["workgroupClusterSizeX"]) if case["macM"] < 256 else 1
    along_n = 3 if case["macN"] < 256 else 2
    sizes = {"m": along_m * case["macM"], "n": along_n * case["macN"], "k": steps * case["macK"]}
    return case | {name: min(size, case[name]) for name, size in sizes.items()} | {"numWGs": min(case["numWGs"], 4)}
