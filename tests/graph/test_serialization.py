import json
import math
from dataclasses import replace

import pytest

from roller import RollerError
from roller.ops import Command, Scratch, SubTileTranspose, T_Mul, Tensor, maximum
from roller.ops.layout import Layout
from roller.testing import random_command
from tests.graph.graphs import mlp

TYPED = """{"version": 1, "operations": [
  {"op": "Tensor", "name": "é", "type": "Half"},
  {"op": "SubTileTranspose", "source": "é", "tile": [16.0, 16]},
  {"op": "E_Mul", "a": "%1", "b": 2, "tag": "twice"},
  {"op": "Tensor", "name": "y", "type": "fp32"},
  {"op": "T_Store_Tiled", "value": "twice", "tensor": "y"}
]}"""


def test_random_commands_come_back():
    for seed in range(60):
        cmd = random_command(seed)
        assert Command.from_json(cmd.to_json()).operations == cmd.operations


def test_layouts_parameters_and_infinities_come_back_through_strict_json():
    cmd = Command()
    x = cmd.add(SubTileTranspose(cmd.add(Tensor('<"&\n', "fp16")), Layout((4,), (8,), (0, 2, 1, 3)).xor(3, 1)))
    product = cmd.add(T_Mul(x, x, acc="fp16", mac_m=64, pad_a=[8, 4]))
    maximum(product, -math.inf)
    cmd.add(Scratch(policy="ZeroedBeforeAndAfter"))
    json.loads(cmd.to_json(), parse_constant=pytest.fail)
    assert Command.from_json(cmd.to_json()).operations == cmd.operations
    assert replace(cmd.operations[product], acc="fp32").parameters == {"mac_m": 64, "pad_a": (8, 4)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_typed_and_windows_files_read_the_same(encoding):
    cmd = Command.from_json(TYPED.replace("\n", "\r\n").encode(encoding))
    assert cmd.fingerprint() == Command.from_json("\ufeff" + TYPED).fingerprint()
    assert cmd.evaluate(é=[[3.0]]) == 6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"tile"', '"tiles"', r"operations\[1\]: unknown key 'tiles': did you mean 'tile'"),
        ("E_Mul", "E_Mull", "did you mean 'E_Mul'"),
        ('"value": "twice"', '"value": "twic"', "did you mean 'twice'"),
        ('"version": 1', '"version": 2', "reads version 1"),
        ('"version": 1,', "", "'version' is missing"),
        ('"b": 2', '"b": 2, "b": 3', "twice in one object"),
        ('"y"}\n', '"y"},\n', "line [67]"),
        ('"version"', "“version”", "straight double quotes"),
        ("[16.0, 16]", "[" * 100_000, "nests too deeply"),
        ("Half", " " * 5_000_000, "larger than"),
    ],
    ids=lambda text: text[:12],
)
def test_faults_are_named(old, new, message):
    with pytest.raises(RollerError, match=message):
        Command.from_json(TYPED.replace(old, new))


def test_any_value_in_any_place_is_read_or_refused():
    document = json.loads(mlp().to_json())
    refused = 0
    for position in (0, 3, 4, 5, 8, 13, 14):
        record = document["operations"][position]
        for key in record:
            for junk in (None, "x", -1, 1e99, [], [[1], {}], {"a": 1}):
                operations = [*document["operations"][:position], record | {key: junk}]
                try:
                    Command.from_json(json.dumps(document | {"operations": operations}))
                except RollerError:
                    refused += 1
    assert refused > 150
