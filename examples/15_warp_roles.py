"""A persistent, warp-specialised GEMM for chips with TMA: one wave loads tiles, and eight multiply them."""

import numpy as np

import terrazzo as tz

BLOCK, BLOCK_K = 128, 64


@tz.function
def produce(ring: tz.Ring, tiles: tz.TileScheduler, K: int) -> None:
    for turn in range(tiles.turns):
        m, n = tiles[turn]
        for k in range(0, K, BLOCK_K):
            ring.put((m * BLOCK, k), (n * BLOCK, k))


@tz.function
def consume(ring: tz.Ring, tiles: tz.TileScheduler, K: int, out: tz.TensorMap) -> None:
    rows, depth = tz.span(0, BLOCK), tz.span(0, BLOCK_K)
    for turn in range(tiles.turns):
        acc = tz.zeros((BLOCK, BLOCK))
        for _ in range(0, K, BLOCK_K):
            x_tile, w_tile = ring.wait()
            acc = tz.dot(x_tile[rows, depth], w_tile[rows, depth].T, acc)
            ring.release()
        m, n = tiles[turn]
        out.store((m * BLOCK, n * BLOCK), acc.to(tz.float16))


@tz.kernel
def gemm(x: tz.Tensor, w: tz.Tensor, out: tz.Tensor) -> None:
    tz.set_workgroup(384, cluster=(2,))
    # A cluster takes two tiles, one above the other, so each workgroup loads half of w's tile for both.
    xs, ws = tz.TensorMap(x, (BLOCK, BLOCK_K)), tz.TensorMap(w, (BLOCK, BLOCK_K), multicast=0)
    ring, K = tz.Ring(xs, ws, stages=4), x.shape[1]
    tiles = tz.TileScheduler(tz.cdiv(out.shape[0], BLOCK), tz.cdiv(out.shape[1], BLOCK))
    tz.run_roles(
        tz.Role(consume, ring, tiles, K, tz.TensorMap(out, (BLOCK, BLOCK)), threads=256, registers=232),
        tz.Role(produce, ring, tiles, K, threads=32, registers=40),
    )


@tz.program
def matmul(x: tz.Tensor, w: tz.Tensor, out: tz.Tensor) -> None:
    count = tz.cdiv(out.shape[0], BLOCK) * tz.cdiv(out.shape[1], BLOCK)
    gemm[tz.persistent_grid(count, cluster=2)](x, w, out)


rng = np.random.default_rng(0)
x, w = (rng.standard_normal((rows, 328)).astype(np.float16) for rows in (200, 136))
out = np.empty((200, 136), np.float16)
with tz.simulate("sm_90"):
    matmul(x, w, out)
np.testing.assert_allclose(out, x.astype(np.float64) @ w.T.astype(np.float64), rtol=2e-3, atol=1e-3)
print("the warp-specialised GEMM is right")
