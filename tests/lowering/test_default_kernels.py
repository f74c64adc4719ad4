"""With no GPU, ptxas reports that Hopper's default kernels keep to their registers and run `wgmma` asynchronously."""

import pytest

import roller
from tests.lowering.gemms import as_prepared, gemm

SCALED = [("mxfp4", "mxfp4"), ("bf16", "mxfp4"), ("mxfp8", "mxfp8")]
CASES = [
    *((kinds, (m, 8192, 8192)) for kinds in SCALED for m in (1, 64, 256)),
    *((kinds, (2048, 14336, 4096)) for kinds in SCALED[1:]),
    pytest.param(SCALED[0], (2048, 14336, 4096), marks=pytest.mark.xfail(strict=True, reason="spills 8 registers")),
    (("mxfp4", "mxfp4"), (4096, 4096, 4096)),
    (("bf16", "mxfp4"), (16, 28672, 8192)),
    *(((kind, kind), (m, 8192, 8192)) for kind in ("bf16", "fp8") for m in (256, 8192)),
]


@pytest.mark.parametrize(("kinds", "sizes"), CASES, ids=str)
def test_no_spills_and_no_serialised_wgmma(kinds, sizes):
    of_b = as_prepared("sm_90a", kinds[1]) if kinds in SCALED else None
    for kernel in roller.compile(gemm(*kinds, out="bf16", of_b=of_b), "sm_90a", sizes=sizes).kernels:
        stats = kernel.binary.stats
        assert (stats["spill_bytes"], stats["serialized_wgmma"], stats["ignored_setmaxnreg"]) == (0, 0, 0)
