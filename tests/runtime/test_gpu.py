"""Device arrays, streams, threads and graphs on a real GPU of either vendor."""

import copy
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roller
from roller.runtime.replays import replays_of
from roller.runtime.scratch import scratch_of
from tests.graph.graphs import gemm

pytestmark = pytest.mark.gpu
K = 4096


@pytest.fixture(scope="module")
def program():
    return roller.compile(gemm("bf16"), split_k=4)  # so that it needs scratch


def ones(torch, value=1.0):
    a, b = (torch.full((rows, K), fill, dtype=torch.bfloat16, device="cuda") for rows, fill in ((4, value), (64, 1.0)))
    return {"A": a, "B": b.T, "alpha": 1.0, "beta": 0.0}


def test_tensors_are_used_in_place(torch):
    wide = torch.randint(-4, 5, (70, 200), device="cuda").bfloat16()
    b = torch.randint(-4, 5, (48, 128), device="cuda").bfloat16().T
    for a in (wide[:, :128], wide[:, 64:192], wide[:, 3:131]):
        assert torch.equal(roller.matmul(a, b), a.float() @ b.float())
    frame = torch.zeros(72, 64, device="cuda")
    roller.matmul(a, b, out=frame[1:71, 5:53])
    assert torch.equal(frame[1:71, 5:53], a.float() @ b.float())
    frame[1:71, 5:53] = 0
    assert not frame.any()
    with pytest.raises(roller.RollerError, match="declared row-major"):
        roller.matmul(wide[:, :256:2][:, :64], b[:64])


def test_threads_and_streams_keep_their_own_scratch(torch, program):
    def serve(value, stream):
        with torch.cuda.stream(stream):
            arguments = ones(torch, value)
            results = torch.stack([program(**arguments) for _ in range(2000)])
            return bool((results == K * value).all())

    shared = torch.cuda.Stream()
    with ThreadPoolExecutor(4) as threads:
        streams = [torch.cuda.default_stream(), torch.cuda.Stream(), shared, shared]
        assert all(threads.map(serve, (1.0, 2.0, 3.0, 4.0), streams))


@pytest.mark.parametrize(("rows", "parameters"), [(4, {}), (512, {}), (512, {"workgroup_cluster_size_x": 2})])
def test_repeated_calls_read_what_their_arguments_hold_now(torch, rows, parameters):
    if parameters and roller.gpus()[0].vendor != "nvidia":
        pytest.skip("only NVIDIA's calls become graphs, with clusters or without")
    x = torch.ones(rows, K, dtype=torch.bfloat16, device="cuda")
    weights, scales = roller.prepare(*roller.quantize(x.new_ones(512, K).T, "fp4", axis=0))
    out, kept = torch.empty(rows, 512, device="cuda"), len(replays_of(gpu := roller.gpus()[0]).ready)

    def multiply():  # one kernel quantises x, and others follow
        return roller.matmul(x, weights, None, scales, quantize_a="fp4", out=out, **parameters)

    for step in range(100):
        x.fill_(value := 2.0 ** (step % 7))
        assert (multiply() == K * value).all()
    assert len(replays_of(gpu).ready) == kept + (gpu.vendor == "nvidia")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        multiply()
    x.fill_(3)
    graph.replay()
    assert (out == 3 * K).all()


def test_a_named_stream_orders_the_launch(torch, program):
    side, arguments = torch.cuda.Stream(), ones(torch)
    program(**arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
        arguments["A"].fill_(3)
    result = program(**arguments, stream=side)
    side.synchronize()
    assert (result == 3 * K).all()


def test_graphs_replay_and_give_their_scratch_back(torch, program):
    scratch, held = scratch_of(roller.gpus()[0]), []
    for _ in range(6):
        arguments = ones(torch)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = program(**arguments)
        for value in (1, 2):
            arguments["A"].fill_(value)
            graph.replay()
            assert (result == K * value).all()
        del graph
        gc.collect()
        torch.cuda.synchronize()
        held.append(scratch.held_bytes)
    assert held[-1] - held[0] < 5 * (held[1] - held[0] or 1)  # the driver tells of a graph's end a little later


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100000_launches_leak_nothing(torch, program):
    def in_use():
        torch.cuda.synchronize()
        with open("/proc/self/statm") as pages:
            return np.array([int(pages.read().split()[1]) * 4096, -torch.cuda.mem_get_info()[0]])

    arguments = ones(torch)
    bound = program.bind(**arguments)
    for launches in (5_000, 50_000):
        before = in_use()
        for _ in range(launches):
            program(**arguments), bound()
    assert (in_use() - before < 2**20).all()
    assert (bound() == K).all()


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_other_libraries(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    xp = pytest.importorskip(library)
    for seed in range(2):
        a, b = np.random.default_rng(seed).integers(-4, 5, (2, 64, 64)).astype(np.float16)
        d = roller.matmul(on_gpu := xp.asarray(a), xp.asarray(b))
        assert type(d) is type(on_gpu)
        assert d.tolist() == (a.astype(np.float32) @ b).tolist()


def test_timing_and_tuning():
    sizes = {"M": 512, "N": 512, "K": 512}
    found = roller.tune(gemm("bf16"), sizes=sizes, space={"mac_m": [64, 128]}, progress=False)
    assert 1e-6 < found.candidates[0].cost <= found.default.cost < 1e-3
    assert roller.compile(gemm("bf16"), sizes=sizes).parameters == found.program.parameters


def test_a_language_model_matches_its_dequantised_twin(torch):
    transformers = pytest.importorskip("transformers")
    from examples.language_model import logit_errors, swap_linear_layers

    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=1024)  # two blocks of SmolLM2-135M
    original = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16).eval()
    model, twin = copy.deepcopy(original), copy.deepcopy(original)
    assert swap_linear_layers(model.model.layers, "fp4", twin.model.layers) == 14
    tokens = torch.randint(1024, (2, 19), device="cuda")
    errors = logit_errors(model, twin, tokens)
    print(errors)
    assert list(errors) == ["eager", "compiled", "captured"]
    assert max(errors.values()) < 0.02  # bf16 rounding, in another order of sums
    with torch.no_grad():
        unquantised, quantised = original(tokens).logits, twin(tokens).logits
    assert (unquantised - quantised).norm() / quantised.norm() > 0.05  # so the bound tells weights apart
