"""A GEMM for Blackwell: a wave loads, a wave starts products into tensor memory, and four store results."""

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
def multiply(ring: tz.Ring, results: tz.Ring, tiles: tz.TileScheduler, K: int) -> None:
    rows, depth = tz.span(0, BLOCK), tz.span(0, BLOCK_K)
    for _ in range(tiles.turns):
        (acc,) = results.acquire()
        for k in range(0, K, BLOCK_K):
            x_tile, w_tile = ring.wait()
            acc.dot(x_tile[rows, depth], w_tile[rows, depth].T, accumulate=k > 0)
            ring.release()
        results.commit()


@tz.function
def finish(results: tz.Ring, tiles: tz.TileScheduler, out: tz.TensorMap) -> None:
    for turn in range(tiles.turns):
        (acc,) = results.wait()
        tile = acc.load().to(tz.float16)
        results.release()
        m, n = tiles[turn]
        out.store((m * BLOCK, n * BLOCK), tile)


@tz.kernel
def gemm(x: tz.Tensor, w: tz.Tensor, out: tz.Tensor) -> None:
    tz.set_workgroup(256, cluster=(2,))
    xs, ws = tz.TensorMap(x, (BLOCK, BLOCK_K)), tz.TensorMap(w, (BLOCK, BLOCK_K), multicast=0)
    ring, K = tz.Ring(xs, ws, stages=6), x.shape[1]
    # With two accumulators, the next tile's products run while this one is stored.
    results = tz.Ring(((BLOCK, BLOCK), tz.float32, "tensor"), stages=2)
    tiles = tz.TileScheduler(tz.cdiv(out.shape[0], BLOCK), tz.cdiv(out.shape[1], BLOCK))
    tz.run_roles(
        tz.Role(finish, results, tiles, tz.TensorMap(out, (BLOCK, BLOCK)), threads=128),
        tz.Role(multiply, ring, results, tiles, K, threads=32),
        tz.Role(produce, ring, tiles, K, threads=32),
    )


@tz.program
def matmul(x: tz.Tensor, w: tz.Tensor, out: tz.Tensor) -> None:
    tz.require(x.shape[1] > 0, "with K = 0, nothing would write the accumulators")
    count = tz.cdiv(out.shape[0], BLOCK) * tz.cdiv(out.shape[1], BLOCK)
    gemm[tz.persistent_grid(count, cluster=2)](x, w, out)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal((rows, 456)).astype(np.float16) for rows in (200, 136))
    out = np.empty((200, 136), np.float16)
    with tz.simulate("sm_100"):
        matmul(x, w, out)
    np.testing.assert_allclose(out, x.astype(np.float64) @ w.T.astype(np.float64), rtol=2e-3, atol=1e-3)
    print("the GEMM in tensor memory is right")
