"""Composable Kernel's MX GEMM configurations, as sets of parameters."""

from typing import Any


def _ck(tile: tuple[int, int, int], waves: tuple[int, int], **others: Any) -> dict[str, Any]:
    return {
        **dict(zip(("mac_m", "mac_n", "mac_k"), tile, strict=True)),
        "wave_m": 16,
        "wave_n": 16,
        "wave_k": 128,
        "workgroup_size_x": 64 * waves[0],
        "workgroup_size_y": waves[1],
        "load_path_a": "BufferToLDS",
        "load_path_b": "BufferToLDS",
        # Its spatially local tile partitioner, with GroupNum 8 and M01 4.
        "workgroup_remap_xcc": True,
        "workgroup_mapping_dim": 0,
        "workgroup_mapping_value": 4,
        "split_k": 1,
        **others,
    }


_PRESHUFFLED = {"stages": 2, "load_path_b": "BufferToVGPR"}

PRESETS: dict[str, dict[str, Any]] = {
    "ck_async_128x128x512": _ck((128, 128, 512), (1, 4), stages=2),
    "ck_async_64x128x256": _ck((64, 128, 256), (1, 4), stages=2),
    "ck_ping_pong_128x256x128": _ck((128, 256, 128), (4, 2), ping_pong=True),
    "ck_preshuffle_128x512x256": _ck((128, 512, 256), (1, 4), **_PRESHUFFLED),
    "ck_preshuffle_128x256x256": _ck((128, 256, 256), (1, 4), **_PRESHUFFLED),
}
