"""Commands that several test files use."""

from roller.ops import (
    BlockQuantize,
    BlockScale,
    Command,
    Gather,
    Scalar,
    SubTileTranspose,
    T_Mul,
    T_Store_Tiled,
    Tensor,
    silu,
)


def scaled(cmd, name, order, dtype="fp4", batch=False):
    data = cmd.add(Tensor(name, dtype, order, batch))
    scales = cmd.add(Tensor(f"scale{name}", "e8m0", order, batch))
    return cmd.add(BlockScale(data, scales, (1, 32) if order == "T" else (32, 1)))


def mx_gemm():
    cmd = Command()
    a = scaled(cmd, "A", "T")
    b = cmd.add(SubTileTranspose(cmd.add(Tensor("B", "fp4", order="N")), (32, 16)))
    sb = cmd.add(SubTileTranspose(cmd.add(Tensor("scaleB", "e8m0", order="N")), (32, 8, 4)))
    ab = cmd.add(T_Mul(a, cmd.add(BlockScale(b, sb, (32, 1)))))
    cmd.add(T_Store_Tiled(ab, cmd.add(Tensor("D", "fp32"))))
    return cmd


def gemm(dtype="bf16", out="fp32"):
    cmd = Command()
    ab = cmd.add(Tensor("A", dtype)) @ cmd.add(Tensor("B", dtype, "N"))
    d = cmd.add(Scalar("alpha")) * ab + cmd.add(Scalar("beta")) * cmd.add(Tensor("C", "fp32"))
    cmd.add(T_Store_Tiled(d, cmd.add(Tensor("D", out))))
    return cmd


def mlp():
    cmd = Command()
    h = cmd.add(Tensor("X", "bf16")) @ scaled(cmd, "W1", "N")
    q = cmd.add(BlockQuantize(silu(h[:, 0::2]) * h[:, 1::2], "fp4"))
    y = cmd.add(BlockScale(q, q.scales, (1, 32))) @ scaled(cmd, "W2", "N")
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("Y", "bf16"))))
    return cmd


def experts():
    cmd = Command()
    x = cmd.add(Gather(cmd.add(Tensor("X", "bf16")), cmd.add(Tensor("tokens", "int32"))))
    y = cmd.add(T_Mul(x, scaled(cmd, "W", "N", batch=True), groups=cmd.add(Tensor("offsets", "int32"))))
    y = y + cmd.add(Tensor("bias", "fp32", batch=True))
    cmd.add(T_Store_Tiled(y, cmd.add(Tensor("Y", "fp32")), rows=cmd.add(Tensor("slots", "int32"))))
    return cmd


AWKWARD_NAME = '<script>"&\n</script>'


def awkward():
    cmd = Command()
    ab = cmd.add(Tensor(AWKWARD_NAME, "fp16")) @ cmd.add(Tensor("B", "fp16", "N"))
    cmd.add(T_Store_Tiled(ab, cmd.add(Tensor("D", "fp32"))))
    return cmd
