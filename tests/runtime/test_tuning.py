import dataclasses

import numpy as np
import pytest

import roller
from roller import RollerError, tuned, tuning
from roller.matmul import program_for
from roller.ops import Command, T_Mul, T_Store_Tiled, Tensor
from tests.graph.graphs import gemm
from tests.lowering import gemms

SIZES = {"M": 40, "N": 64, "K": 64}
SPACE = {"mac_m": [32, 64, 33]}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLER_CACHE_DIR", str(tmp_path))


def tune(**options):
    def asked_for_64(program, arguments):
        return 1 if program.given_parameters.mac_m == 64 else 2

    return roller.tune(gemm("fp16"), "gfx950", sizes=SIZES, progress=False, **{"measure": asked_for_64} | options)


def test_the_winner_serves_later_programs_of_like_sizes():
    found = tune(space=SPACE)
    assert (found.parameters, found.default.cost) == ({"mac_m": 64}, 2)
    assert found.candidates[-1].parameters == {"mac_m": 33}
    assert "33" in found.candidates[-1].problem
    later = roller.compile(gemm("fp16"), "gfx950", sizes=SIZES | {"M": 50})
    assert later.parameters["mac_m"] == 64
    later.uses_tuning = False
    assert later.specialise(later.described_call) != found.program.specialise(later.described_call)


def test_matmul_uses_the_winner_of_an_equal_graph():
    problem = roller.GEMMProblem(type_a="fp16", type_b="fp16", trans_a="T", trans_b="N", trans_d="T", alpha=1, beta=0)
    program = roller.compile(problem.command(lean=True), "gfx950", sizes=SIZES)
    default = program.parameters
    tuned.remember(
        program.command, "gfx950", program.given_parameters, program.described_call, {"mac_k": 32, "stages": 1}
    )
    a, b = np.ones((40, 64), np.float16), np.ones((64, 64), np.float16).T
    chosen = program_for((a, b, *[None] * 6), target="gfx950").variant_of(A=a, B=b).main.parameters
    assert (chosen["mac_k"], chosen["stages"]) == (32, 1) != (default["mac_k"], default["stages"])


def test_a_winner_that_does_not_suit_a_calls_strides_is_passed_over():
    program = roller.compile(gemms.gemm("fp16"), "gfx950", sizes=(64, 64, 256), emulate=True)
    winner = {"load_path_a": "BufferToLDS"}
    tuned.remember(program.command, "gfx950", program.given_parameters, program.described_call, winner)
    a, b = np.ones((64, 257), np.float16)[:, :256], np.ones((64, 256), np.float16).T
    assert (program(A=a, B=b) == 256).all()
    assert program.variant_of(A=a.copy(), B=b).main.parameters["load_path_a"] == "BufferToLDS"


def test_a_product_that_is_batch_invariant_by_itself_takes_no_winner():
    cmd = Command()
    product = cmd.add(T_Mul(cmd.add(Tensor("A")), cmd.add(Tensor("B")), batch_invariant=True))
    cmd.add(T_Store_Tiled(product, cmd.add(Tensor("D"))))
    found = roller.tune(cmd, "gfx950", sizes=SIZES, space={"split_k": [2]}, measure=lambda *_: 1, progress=False)
    assert not found.remembered


def test_a_wrong_candidate_is_never_measured(monkeypatch):
    lower = tuning._lower

    def spoiled(cmd, target, parameters, call):
        compiled = lower(cmd, target, parameters, call)
        idle = [(binary, dataclasses.replace(launch, workgroups=0)) for binary, launch in compiled.launches]
        return compiled._replace(launches=idle) if parameters.mac_m == 64 else compiled

    monkeypatch.setattr(tuning, "_lower", spoiled)
    found = tune(space={"mac_m": [64]})
    assert found.parameters == {}
    assert found.candidates[-1].problem.startswith("wrong result")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"space": {"macM": [64]}}, "did you mean 'mac_m'"),
        ({"space": {"mac_m": 64}}, "must list the values"),
        ({"space": {"mac_m": range(1, 1000), "mac_n": range(1, 1000)}}, "limit is 10000"),
        ({"space": SPACE, "mac_m": 32}, "both fixed"),
    ],
)
def test_refusals(options, complaint):
    with pytest.raises(RollerError, match=complaint):
        tune(**options)


@pytest.mark.oracle
def test_candidates_compile_on_a_dask_cluster():
    from distributed import Client, LocalCluster

    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        found = tune(executor=client.get_executor(pure=False), measure=None)
    assert len([candidate for candidate in found.candidates if candidate.cost]) > 3
    assert not [candidate for candidate in found.candidates if candidate.problem.startswith("wrong")]
    assert found.candidates[0].cost <= found.default.cost


def test_a_winner_that_could_not_be_stored_is_not_called_remembered(monkeypatch):
    monkeypatch.setenv("ROLLER_CACHE_MB", "0")
    assert not tune(space={"mac_m": [64]}).remembered
