import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from roller import __version__, cache, emulator
from roller.cli import main
from roller.program import Program
from tests.graph.graphs import experts, gemm

ROOT = Path(__file__).parents[2]
SMALL = ("--m", 33, "--n", 20, "--k", 64, "--target", "gfx950")
CASE = {"arch": "gfx950", "m": 33, "n": 20, "k": 64, "typeA": "Half", "typeB": "Half", "macM": 32, "note": "größe"}


@pytest.fixture
def roller(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, words)))
        return stop.value.code, *capsys.readouterr()

    return run


def test_gemm_says_where_it_ran(roller):
    status, out, _ = roller("gemm", *SMALL, "--pre-swizzle", "--emulate")
    assert status == 0
    assert all(words in out for words in ("gfx950 (emulated)", "mfma.scale", "swizzled", "passed"))


@pytest.mark.parametrize("more", [("--pre-swizzle",), ("--trans-d", "N", "--type-d", "fp4", "--beta", 1), ("--m", 0)])
def test_gemm_says_when_inputs_repeat(roller, monkeypatch, more):
    monkeypatch.setattr("roller.testing.repeats.DISTINCT", 8)
    monkeypatch.setattr("roller.trial.MOST_DISTINCT_VALUES", 0)
    for option, inputs in (((), "repeated"), (("--distinct",), "distinct")):
        report = json.loads(roller("gemm", *SMALL, *more, *option, "--json")[1])
        assert (report["ok"], report["inputs"]) == (True, inputs)


def test_a_wrong_result_fails(roller, monkeypatch):
    call = Program.__call__

    def spoiled(self, **arguments):
        (result := call(self, **arguments))[3, 4] += 1
        return result

    monkeypatch.setattr(Program, "__call__", spoiled)
    status, out, _ = roller("gemm", *SMALL, "--pre-swizzle", "--json")
    assert (status, json.loads(out)["ok"]) == (1, False)


def test_a_case_reads_the_same_however_it_was_saved(roller, tmp_path):
    reports = []
    for encoding, change in (("utf-8", {}), ("utf-8-sig", {"m": "33", "k": 64.0}), ("utf-16", {"typeA": " half "})):
        text = json.dumps(CASE | change, indent=1, ensure_ascii=False)
        (tmp_path / "case.json").write_text(text, encoding, newline="\r\n")
        reports.append(json.loads(roller("gemm", "--case", tmp_path / "case.json", "--mac-n=32", "--json")[1]))
    assert reports[0] == reports[1] == reports[2]
    assert reports[0]["ok"]
    assert reports[0]["tile"][:2] == [32, 32]
    assert 0 <= reports[0]["error"] < 1e-6


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--mac-mm", 64), "did you mean 'mac_m'"),
        (("--type-a", "fp5"), "unknown type"),
        (("--case", "absent.json"), "absent.json"),
        (("--case", __file__), "is not JSON"),
        (("--case", ROOT / "tests/data/rocroller_cases.json"), "one JSON object for one GEMM"),
        (("stray",), "follows no option"),
        ((*SMALL, "--bench", "--emulate"), "needs a real GPU"),
        (("--m", 10**5, "--n", 10**5, "--k", 10**5, "--emulate"), "hours"),
    ],
)
def test_refusals_are_one_message_and_still_json(roller, words, complaint):
    status, out, err = roller("gemm", *words, "--json")
    assert (status, json.loads(out)["ok"]) == (2, False)
    assert complaint in err
    assert complaint in json.loads(out)["message"]


def test_compile_overwrites_only_its_own_manifest(roller, tmp_path):
    assert [roller("compile", *SMALL, "-o", tmp_path)[0] for _ in range(2)] == [0, 0]
    (tmp_path / "manifest.json").write_text(theirs := '{"name": "an app"}')
    assert roller("compile", *SMALL, "-o", tmp_path)[0] == 2
    assert (tmp_path / "manifest.json").read_text() == theirs


def test_the_manifest_is_enough_to_launch_from(roller, tmp_path):
    (tmp_path / "command.json").write_text(gemm("fp16").to_json())
    assert roller("compile", "--command", tmp_path / "command.json", *SMALL, "-o", tmp_path)[0] == 0
    manifest, memory = json.loads((tmp_path / "manifest.json").read_text()), emulator.Memory()
    arrays = {
        "A": np.ones(33 * 64, "e"),
        "B": np.ones(64 * 20, "e"),
        "C": np.ones(33 * 20, "f"),
        "D": np.ones(33 * 20, "f"),
    }
    assert {name: x.nbytes for name, x in arrays.items()} == {
        name: x["bytes"] for name, x in manifest["tensors"].items()
    }
    arrays |= {each["name"]: np.zeros(each["size_bytes"], np.uint8) for each in manifest["temporaries"]}
    words = {name: memory.map(array.view(np.uint8), True, name) for name, array in arrays.items()}
    words |= dict(zip(("alpha", "beta"), struct.unpack("II", struct.pack("ff", 2, 3)), strict=True))
    for launch in manifest["launches"]:
        code, packed = tmp_path / launch["code_object"], bytearray(launch["argument_bytes"])
        assert code.read_bytes()[:4] == b"\x7fELF"
        for each in launch["arguments"]:
            value = each["value"] if each["kind"] == "integer" else words[each.get("tensor") or each["scalar"]]
            packed[each["offset"] : each["offset"] + each["size"]] = value.to_bytes(each["size"], "little")
        kernel, grid = emulator.parse(code.with_suffix(".s").read_text()), (launch["workgroups"], 1, 1)
        emulator.launch(kernel, memory, packed, grid, launch["threads"], launch["dynamic_shared_bytes"])
    assert (arrays["D"] == 2 * 64 + 3).all()


def test_info(roller):
    found = json.loads(roller("info", "--json")[1])
    assert {"gfx950", "sm_90a"} <= found["targets"].keys()
    assert found["cache"]["folder"].startswith(os.environ["ROLLER_CACHE_DIR"])


def test_clearing_a_read_only_cache_says_so(roller, tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLER_CACHE_DIR", str(tmp_path))
    cache.write("entry", b"kernel")
    with monkeypatch.context() as read_only:
        read_only.setattr(Path, "unlink", Mock(side_effect=PermissionError))
        status, _, err = roller("info", "--clear-cache")
    assert (status, "1 files are left" in err) == (2, True)
    assert json.loads(roller("info", "--clear-cache", "--json")[1])["cache"]["files"] == 0


@pytest.mark.oracle
def test_tune(roller):
    varied = ("--vary", "mac-m=16, 32,", "--vary", "macM=64")
    status, out, _ = roller("tune", *SMALL, "--type-a", "fp16", *varied, "--jobs", 2, "--json")
    assert status == 0
    tried = [each["parameters"].get("mac_m", 0) for each in json.loads(out)["candidates"] if each["cost"]]
    assert sorted(tried) == [0, 16, 32, 64]


@pytest.mark.parametrize(("entry", "complaint"), [("mac-m", "lists no values"), ("mac-mm=1", "did you mean 'mac_m'")])
def test_tune_refuses_what_it_cannot_vary(roller, entry, complaint):
    status, _, err = roller("tune", *SMALL, "--vary", entry)
    assert (status, complaint in err) == (2, True)


def test_help_and_version(roller):
    assert roller("--version")[:2] == (0, f"roller {__version__}\n")
    for command in ("gemm", "compile", "tune", "draw"):
        status, out, _ = roller(command, "-h")
        assert (status, "--prepared" in out) == (0, True)


def test_help_loads_nothing_heavy():
    code = "import sys, roller.cli; print({'numpy', 'llvmlite', 'networkx', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout == "set()\n"


@pytest.mark.oracle
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_install_runs_beside_a_users_own_ops_module(source, tmp_path):
    def run(*command, folder=tmp_path):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")  # an sdist, and the wheel from that
        (package,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--quiet", "--no-compile", package)
    (tmp_path / "work").mkdir()
    for name in ("ops", "lowering"):
        (tmp_path / "work" / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    for start in (["../env/bin/roller"], ["../env/bin/python", "-m", "roller"]):
        assert json.loads(run(*start, "gemm", *map(str, SMALL), "--json", folder=tmp_path / "work"))["ok"]


def test_a_commands_own_sizes_are_options(roller, tmp_path):
    (tmp_path / "graph").write_text(experts().to_json())
    words = ("compile", "--command", tmp_path / "graph", "--m", 8, "--n", 16, "--k", 32, "-o", tmp_path)
    status, _, err = roller(*words, "--groups", 5, "--macM", 16, "--arch", "GFX942")
    found = json.loads((tmp_path / "manifest.json").read_text())
    assert (status, found["target"], found["parameters"]["mac_m"], "--groups" in err) == (0, "gfx942", 16, False)
    assert found["sizes"]["groups"] == found["tensors"]["W"]["shape"][0] == 5
    assert "--groups 3" in roller(*words)[2]
    assert [roller(*words, option, 3)[0] for option in ("--sizes", "--batch", "--type-d")] == [2, 2, 2]


def test_a_compile_that_fails_half_way_leaves_no_manifest(roller, tmp_path):
    assert roller("compile", *SMALL, "-o", tmp_path)[0] == 0
    (listing := next(tmp_path.glob("*.s"))).unlink()
    listing.mkdir()
    assert roller("compile", *SMALL, "-o", tmp_path)[0] == 2
    assert not (tmp_path / "manifest.json").exists()
