import os
import subprocess
import sys

USERS_FILE = """
import roller
from roller.ops import *
from roller.testing import check
cmd = Command()
scales = cmd.add(SubTileTranspose(cmd.add(Tensor("scales", "e8m0")), roller.layouts.gfx950_scales()))
a = cmd.add(BlockScale(cmd.add(Tensor("A", "fp4")), scales, (1, 32)))
cmd.add(T_Store_Tiled(relu(a @ cmd.add(Tensor("B", "bf16", "N"))), cmd.add(Tensor("D", "bf16"))))
def test_right(target): check(cmd, target, sizes=(32, 16, 256))
def test_planted(target): check(cmd, target, sizes=(32, 16, 256), prepare={"scales": lambda s: s.tobytes()})
"""
OTHERS = """
import pytest
@pytest.mark.targets("gfx942", ["sm_90a"])
def test_marked(target): pass
def test_all(target): pass
@pytest.mark.parametrize("target", ["own"])
def test_own(target): assert target == "own"
@pytest.mark.gpu
def test_gpu(): raise AssertionError
@pytest.mark.gpu
def test_both(target): raise AssertionError
"""


def run(folder, source, *options):
    (folder / "test_user.py").write_text(source, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--strict-markers", "-p", "roller.testing.plugin"]
    environment = os.environ | {"ROLLER_EMULATE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}
    done = subprocess.run([*command, *options], cwd=folder, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_a_users_ten_lines_run_on_three_targets_and_point_to_planted_scales(tmp_path):
    output = run(tmp_path, USERS_FILE, "--roller-target", "gfx950,gfx942", "--roller-target=gfx1201")
    assert "3 failed, 3 passed" in output
    assert output.count("E   AssertionError: the scales in scales are not in their declared layout") == 3


def test_which_targets_a_test_gets(tmp_path):
    output = run(tmp_path, OTHERS)
    for line in ("marked[gfx942] PASSED", "marked[sm_90a] SKIPPED", "all[gfx90a] PASSED", "own] PASSED", "gpu SKIPPED"):
        assert line in output
    assert "both[gfx950] SKIPPED" in output
    assert "marked[gfx950]" not in output and "all[sm_90a]" not in output
    assert "did you mean 'gfx950'" in run(tmp_path, OTHERS, "--roller-target=gfx95")
