import numpy as np
import pytest

from nexus_collectives import Quantize8, RandomK, TopK, all_reduce_compressed
from nexus_trio import open_world, run_local


class Signs:
    """A user's own compressor."""

    residual = None

    def compress(self, values):
        return float(np.abs(values).mean()), np.packbits(values > 0)

    def add_to(self, total, payload):
        scale, bits = payload
        total += scale * (2.0 * np.unpackbits(bits, count=len(total)) - 1)


COMPRESSORS = {
    "TopK": (lambda: TopK(0.05), 0.07),
    "RandomK": (lambda: RandomK(0.05), 0.06),
    "Quantize8": (Quantize8, 0.14),
    "Signs": (Signs, 0.03),
}


@pytest.mark.parametrize(("make", "share"), COMPRESSORS.values(), ids=COMPRESSORS)
async def test_nothing_is_lost_only_late_and_fewer_bytes_move(make, share):
    inputs = np.random.default_rng(0).normal(size=(3, 10, 50, 101))

    async def main(comm):
        compressor = make()
        results = [
            await all_reduce_compressed(comm, x.copy(), compressor) for x in inputs[comm.rank]
        ]
        sent = sum(peer.bytes_sent for peer in comm.stats().values())
        return np.array(results), compressor.residual, sent

    results, residuals, sent = zip(*await run_local(3, main), strict=True)
    assert len({each.tobytes() for each in results}) == 1
    np.testing.assert_allclose(results[0].sum(0) + sum(residuals), inputs.sum((0, 1)), atol=1e-9)
    assert sum(sent) < share * 2 * inputs.nbytes


async def test_top_k_sends_the_largest_first_and_the_rest_later():
    async def main(comm):
        top = TopK(0.5)
        inputs = [[1, -8, 4, 2], [0, 0, 0, 0]]
        return [
            (await all_reduce_compressed(comm, np.array(x, "e"), top, "mean")).tolist()
            for x in inputs
        ]

    assert await run_local(2, main) == [[[0, -8, 4, 0], [1, 0, 0, 2]]] * 2


@pytest.mark.parametrize("make", [make for make, _ in COMPRESSORS.values()], ids=COMPRESSORS)
async def test_what_is_not_finite_gets_through_at_once_and_does_not_linger(make):
    async def main(comm):
        x, compressor = np.ones(100), make()
        x[comm.rank] = [np.nan, np.inf][comm.rank]
        await all_reduce_compressed(comm, x, compressor)
        assert (np.isnan(x[0]), x[1]) == (True, np.inf)
        assert np.isfinite(await all_reduce_compressed(comm, np.ones(100), compressor)).all()
        with pytest.raises(ValueError, match="one compressor for each array"):
            await all_reduce_compressed(comm, np.ones(3), compressor)

    await run_local(2, main)


@pytest.mark.parametrize("compressor", [TopK(0.1), RandomK(0.1), Quantize8()], ids=repr)
@pytest.mark.parametrize("shape", [(0,), ()])
async def test_degenerate_shapes(compressor, shape):
    compressor.residual = None
    (result,) = await run_local(1, all_reduce_compressed, np.ones(shape), compressor)
    assert np.array_equal(result, np.ones(shape))


@pytest.mark.parametrize("fraction", [0, 1.5, np.nan, "0.1"])
def test_a_bad_fraction_is_refused(fraction):
    with pytest.raises((TypeError, ValueError), match="fraction"):
        TopK(fraction)


@pytest.mark.parametrize("seed", [-1, None, 0.5])
def test_a_bad_seed_is_refused_before_any_call(seed):
    with pytest.raises((TypeError, ValueError), match="seed"):
        RandomK(0.1, seed=seed)


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_number_of_ranks(processes):
    async def main():
        import tracemalloc

        async with open_world() as comm:
            x = np.ones(16_000_000, "f")
            tracemalloc.start()
            await all_reduce_compressed(comm, x, Quantize8())
            print(tracemalloc.get_traced_memory()[1])

    two, six = (max(map(int, processes.check(n, main).stdout.split()[1::2])) for n in (2, 6))
    assert six < two + 3 * 16_000_000  # Four more payloads would be 64 MB.


async def test_the_largest_float_stays_finite():
    x = np.full(1, np.finfo("f").max)
    assert np.isfinite(await run_local(1, all_reduce_compressed, x, Quantize8())).all()
