import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import roller
from roller import RollerError
from roller.cli import main
from roller.ops import Command, Tensor, layouts
from roller.testing import check, random_command
from tests.graph.graphs import AWKWARD_NAME, awkward, gemm, mlp, mx_gemm

pygraphviz = pytest.importorskip("pygraphviz")

SIZES = {"M": 256, "N": 256, "K": 512}


def texts(picture):
    """The words of a picture, read back from its SVG by a strict parser."""
    root = ElementTree.fromstring(picture.svg)
    assert not root.findall(".//{*}script")
    return [" ".join(element.text.replace("\u2060", "").split()) for element in root.findall(".//{*}text")]


@pytest.fixture(scope="module")
def program():
    return roller.compile(awkward(), "gfx950", sizes=SIZES, mac_m=64, mac_n=64)


def test_a_command_shows_types_sizes_layouts_and_kernels():
    assert {"scaleB", "e8m0 K/32 × N", "swizzled(32, 8, 4).T", "one kernel"} <= set(texts(roller.draw(mx_gemm())))
    assert "fp4 7 × 64" in texts(roller.draw(mx_gemm(), sizes={"M": 7, "K": 64}))
    graph = roller.draw(mlp()).graph
    assert [{"4", "13"} <= set(cluster) for cluster in graph.subgraphs()].count(True) == 1
    assert {"kernel 0", "kernel 1"} <= set(texts(roller.draw(mlp())))


def test_any_command_can_be_drawn():
    unfinished = Command()
    unfinished.add(Tensor("x"))
    for cmd in [unfinished, *map(random_command, range(12))]:
        assert set(cmd.tensors) <= set(texts(roller.draw(cmd)))


def test_a_layout_shows_offsets_and_positions():
    words = texts(roller.draw(roller.Layout((2,), (2,), (0, 2, 1, 3)), shape=(2, 3)))
    assert words[words.index("each element shows its offset in memory") + 4 :][:8] == list("00141236")
    assert " ".join(w for w in words if re.fullmatch(r"\d,\d|pad", w)) == "0,0 0,1 1,0 1,1 0,2 pad 1,2 pad"


@pytest.mark.parametrize("name", ["plain", "aiter_e8m0", "hipblaslt(fp4)", "ck_scales_permute_n", "gfx1250_scales"])
def test_named_layouts_find_a_shape_of_their_own(name):
    assert "0,0" in texts(roller.draw(name))


def test_each_format(tmp_path):
    for suffix, start in {"svg": b"<svg", "PNG": b"\x89PNG", "dot": b"digraph", "html": b"<!doctype"}.items():
        roller.draw(gemm(), tmp_path / f"a.{suffix}")
        assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)


def test_passes_show_what_they_add_and_remove(program):
    def boxes(change, **options):
        graph = roller.draw(program, **options).graph
        return " ".join(node.attr["label"] for node in graph.nodes() if node.attr.get("class") == change)

    assert "B.tile" in boxes("added", after="stage_operands")
    assert "Await" in boxes("added", after="pipeline") and "Await" in boxes("removed", after="count_waits")
    assert "Fragment" in boxes("added", view="coordinates", after="choose_instructions")
    assert not boxes("added", view="coordinates", after="vectorise")


def test_a_large_kernel_is_folded():
    program = roller.compile(mx_gemm(), "sm_90a")
    assert len(program.variant.main.graph.control) > 200
    assert len(roller.draw(program, view="control").graph) < 70
    assert all(texts(roller.draw(program, view=view, kernel=0)) for view in ("coordinates", "lanes", "banks"))


def test_lanes_and_banks(program):
    assert {"The sums", "Waves", "63"} <= set(texts(roller.draw(program, view="lanes")))
    assert any(re.fullmatch("Reading B.tile: .*", word) for word in texts(roller.draw(program, view="banks")))


def test_banks_of_six_bit_values():
    program = roller.compile(gemm("fp6"), "gfx950", sizes=SIZES, mac_m=64, mac_n=64)
    assert any(word.startswith("Reading A") for word in texts(roller.draw(program, view="banks")))


def test_the_page_ties_operations_to_their_assembly(program):
    page = roller.draw(program, view="explorer").html
    data = json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])
    boxes = data["passes"][-1]["control"]["boxes"].values()
    lines = {box["title"]: [line for _, some in box["sections"] for line in some] for box in boxes}
    assert any(line.startswith("v_mfma") for line in lines["Multiply"])
    assert any("_store_" in line for line in lines["Store D"])
    assert not any(line.startswith("v_mfma") for title in lines.keys() - {"Multiply"} for line in lines[title])
    assert page.count("<script") == 2 and not re.search(r"<(link|img)|src=", page)


def test_names_stay_text(program):
    shown = AWKWARD_NAME.replace("\n", "\\n")
    assert shown in texts(roller.draw(awkward()))
    assert len(pygraphviz.AGraph(string=roller.draw(awkward()).dot)) == len(awkward().operations)
    for view in ("control", "coordinates", "lanes", "banks"):
        assert any(shown in word for word in texts(roller.draw(program, view=view)))
    assert re.fullmatch(r"\w+", program.kernels[0].binary.symbol) and "script" not in program.llvm_ir
    check(program, sizes=(8, 8, 64))


@pytest.mark.parametrize("name", ["\\N\\G\\", "a\0\x1b\ud800", "&amp;]]>", " ", "名前"])
def test_other_odd_names(name):
    cmd = Command()
    cmd.add(Tensor(name))
    spelled = name.strip() if name.isprintable() else ascii(name)[1:-1]
    assert spelled in texts(roller.draw(cmd))
    assert roller.draw(cmd).png


@pytest.mark.parametrize(
    ("thing", "options", "message"),
    [
        (gemm(), {"path": "a.pdf"}, "end its name in"),
        (gemm(), {"path": "no/such/folder.svg"}, "cannot write"),
        (gemm(), {"view": "lanes"}, "compile it"),
        (None, {"view": "lane"}, "did you mean 'lanes'"),
        (None, {"after": "pipelin"}, "did you mean 'pipeline'"),
        (None, {"view": "banks", "after": "tile"}, "after= does not apply"),
        (None, {"kernel": 7}, "from 0 to 0"),
        (layouts.plain(), {"shape": (10**6, 10**6)}, "smaller shape"),
        (3, {}, "takes a Command"),
    ],
)
def test_refusals(program, thing, options, message):
    with pytest.raises(RollerError, match=message):
        roller.draw(thing or program, **options)


@pytest.mark.parametrize(
    ("options", "word"),
    [("--pre-swizzle", "SubTileTranspose"), ("--layout cublas_128x4", "Memory"), ("--m 64 --view lanes", "Waves")],
)
def test_command_line(tmp_path, options, word):
    with pytest.raises(SystemExit) as exit_status:
        main(["draw", "-o", str(tmp_path / "a.svg"), *options.split()])
    assert exit_status.value.code == 0 and word in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_notebooks_show_pictures_inline(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    pytest.importorskip("IPython")
    code = """
from IPython.core.interactiveshell import InteractiveShell
show = InteractiveShell.instance().display_formatter.format
import roller
cmd = roller.GEMMProblem().command()
assert all("<svg" in show(x)[0]["image/svg+xml"] for x in (cmd, cmd.layout("A"), roller.draw(cmd)))
"""
    subprocess.run([sys.executable, "-c", code], check=True)
