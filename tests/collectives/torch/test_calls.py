"""Each call of torch.distributed gives Gloo's result. One job checks them all."""

# ruff: noqa: F821 (The ranks' functions see the prelude of torch_ranks.py.)

import pytest

from support.marks import exhaustive
from support.torch_ranks import check_ranks


def compare_with_gloo():
    from functools import partial

    Op = dist.ReduceOp
    last, after, before = size - 1, (rank + 1) % size, (rank - 1) % size
    init()
    gloo = dist.new_group(backend="gloo")
    assert (dist.get_backend(), dist.get_backend(gloo)) == ("nexus", "gloo")

    def data(*shape, dtype=torch.float32, seed=0):
        """Small whole numbers, so that the order of a reduction does not matter."""
        generator = torch.Generator().manual_seed(100 * seed + rank)
        return torch.randint(0, 6, shape, generator=generator).to(dtype)

    def parts(*shape):
        return [data(*shape, seed=seed) for seed in range(size)]

    def blanks(*shape):
        return [torch.full(shape, -1.0) for _ in range(size)]

    # Each returns its outputs, and the call that fills them.
    def all_reduce(op, dtype, shape=(3, 5)):
        return (x := data(*shape, dtype=dtype)), partial(dist.all_reduce, x, op)

    def all_reduce_sparse():
        return (x := (data(6, 2) // 4).to_sparse(1)), partial(dist.all_reduce, x)

    def all_reduce_coalesced():
        return (x := [data(3), data(2, 2)]), partial(dist.all_reduce_coalesced, x, Op.MAX)

    def broadcast(dtype):
        return (x := data(4, 2, dtype=dtype)), partial(dist.broadcast, x, last)

    def reduce(op):
        x = data(7)
        return x if rank == 1 else [], partial(dist.reduce, x, 1, op)

    def all_gather(*shape):
        return (out := blanks(*shape)), partial(dist.all_gather, out, data(*shape))

    def all_gather_into_tensor():
        out = torch.empty(2 * size, 3)
        return out, partial(dist.all_gather_into_tensor, out, data(2, 3))

    def all_gather_coalesced():
        out = list(map(list, zip(blanks(2), blanks(1, 3), strict=True)))
        return out, partial(dist.all_gather_coalesced, out, [data(2), data(1, 3)])

    def gather():
        out = blanks(2, 2) if rank == last else []
        return out, partial(dist.gather, data(2, 2), out, last)

    def scatter():
        out = torch.empty(2, 2)
        return out, partial(dist.scatter, out, parts(2, 2) if rank == 1 else None, 1)

    def reduce_scatter(op):
        return (out := torch.empty(2, 3)), partial(dist.reduce_scatter, out, parts(2, 3), op)

    def reduce_scatter_tensor(op):
        out = torch.empty(2, 3)
        return out, partial(dist.reduce_scatter_tensor, out, data(2 * size, 3), op)

    def all_to_all():
        return (out := blanks(2, 3)), partial(dist.all_to_all, out, parts(2, 3))

    def all_to_all_single():
        out = torch.empty(2 * size, 3)
        return out, partial(dist.all_to_all_single, out, data(2 * size, 3))

    def all_to_all_uneven():
        sent = [rank + 2 * other for other in range(size)]
        got = [other + 2 * rank for other in range(size)]
        out = torch.empty(sum(got), 2)
        return out, partial(dist.all_to_all_single, out, data(sum(sent), 2), got, sent)

    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    ints = [torch.uint8, torch.int8, torch.int32, torch.int64]
    ordinary, bitwise = [Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX], [Op.BAND, Op.BOR, Op.BXOR]
    cases = [
        *[(all_reduce, op, dtype) for op in ordinary for dtype in floats + ints],
        *[(all_reduce, op, dtype) for op in bitwise for dtype in ints],
        *[(all_reduce, op, torch.bool) for op in ordinary + bitwise],
        *[(all_reduce, Op.AVG, dtype) for dtype in floats],
        *[(all_reduce, Op.SUM, torch.float32, shape) for shape in [(), (0, 2), (5_000_001,)]],
        (all_reduce, Op.SUM, torch.complex64),
        *[(broadcast, dtype) for dtype in [*floats, *ints, torch.bool, torch.complex64]],
        *[
            (case, op)
            for case in (reduce, reduce_scatter, reduce_scatter_tensor)
            for op in ordinary
        ],
        *[(all_gather, *shape) for shape in [(), (2, 3), (300_000,)]],
        *[(case,) for case in (all_reduce_sparse, all_reduce_coalesced, gather, scatter)],
        *[(case,) for case in (all_gather_into_tensor, all_gather_coalesced)],
        *[(case,) for case in (all_to_all, all_to_all_single, all_to_all_uneven)],
    ]

    def check(ours, theirs, what):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{what}: {text}")

    started = []
    for case, *args in cases:
        (expected, theirs), (found, ours), (later, start) = (case(*args) for _ in range(3))
        theirs(group=gloo)
        assert ours() is None
        check(found, expected, (case, args))
        started.append((later, expected, start, (case, args)))
    works = [start(async_op=True) for _, _, start, _ in started]
    for work, (found, expected, _, what) in zip(works[::-1], started[::-1], strict=True):
        work.wait()
        check(found, expected, what)

    def futures(group):
        work = dist.all_reduce(data(4), group=group, async_op=True)
        doubled = work.get_future().then(lambda future: 2 * future.value()[0])
        gathered = dist.all_gather(blanks(2), data(2), group=group, async_op=True).get_future()
        dist.barrier(group, async_op=True).wait()
        work.wait()
        assert work.is_completed()
        return [doubled.wait(), work.result(), work.get_future().value(), gathered.wait()]

    def messages(group):
        first, anyone, large = torch.empty(6), torch.empty(2), torch.empty(5_000_000)
        sources = []
        for sender in range(size):
            if rank == sender:
                dist.send(data(2, 3), after, group, tag=5)
                dist.send(data(2), after, group)
            elif before == sender:
                sources += [dist.recv(first, sender, group, tag=5), dist.recv(anyone, group=group)]
        many = [torch.empty(1) for _ in range(40)]
        works = [dist.isend(data(1) + 10 * n, after, group, tag=n % 2) for n in range(40)]
        works += [dist.irecv(many[n], before, group, tag=n % 2) for n in range(40)]
        assert all(work.wait() for work in works)
        ring = [dist.P2POp(dist.isend, data(5_000_000), after, group)]
        ring += [dist.P2POp(dist.irecv, large, before, group)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ring))
        return [first, anyone, sources, many, large]

    def objects(group):
        mine = {"rank": rank, "set": {1, "x" * rank}}
        shared, gathered, scattered, sent = [mine, rank], [None] * size, [None], [mine]
        at_root = [None] * size if rank == 1 else None
        dist.broadcast_object_list(shared, last, group)
        dist.all_gather_object(gathered, mine, group)
        dist.gather_object(mine, at_root, 1, group)
        dist.scatter_object_list(scattered, [[n] * n for n in range(size)], 1, group)
        if rank < 2:
            (dist.recv_object_list if rank else dist.send_object_list)(sent, 1 - rank, group)
        return [shared, gathered, at_root, scattered, sent]

    def short_forms(group):
        a, b, c, d, out = data(2), data(2), data(2), torch.empty(2), blanks(2)
        group.allreduce(a).wait()
        group.allreduce([b], Op.MAX).wait()
        group.broadcast(c, root=last).wait()
        group.allgather(out, data(2)).wait()
        group.reduce_scatter(d, parts(2), Op.MIN).wait()
        group.barrier(timedelta(seconds=60)).wait()
        return [a, b, c, d, out]

    check(short_forms(dist.group.WORLD), short_forms(gloo), "short forms")
    check(futures(None), futures(gloo), "futures")
    check(messages(None), messages(gloo), "messages")
    assert objects(None) == objects(gloo)

    for ranks in ([0, last], [last], list(range(size))):
        pair = [dist.new_group(ranks), dist.new_group(ranks, backend="gloo")]
        if rank in ranks:
            results = [[data(3), data(2)] for _ in pair]
            for group, (x, y) in zip(pair, results, strict=True):
                dist.all_reduce(x, group=group)
                dist.broadcast(y, last, group)
            check(*results, ranks)

    # Gloo refuses the rest, or misreads its strides. So the reference is a plainer call on Gloo.
    def total(x):
        dist.all_reduce(x := x.detach().clone().contiguous(), group=gloo)
        return x

    for factor in (0.5, torch.tensor([0.5])):
        x, y, part, expected = data(size), data(size), torch.empty(1), total(data(size)) / 2
        dist.reduce_scatter_tensor(part, x, Op.PREMUL_SUM(factor))
        dist.all_reduce(x, Op.PREMUL_SUM(factor))
        dist.all_reduce_coalesced([y], Op.PREMUL_SUM(factor))
        check([x, y, part[0]], [expected, expected, expected[rank]], "PREMUL_SUM")
    dist.gather(data(2), expected := blanks(2) if rank == last else None, last, gloo)
    dist.group.WORLD.gather_single(found := torch.empty(2 * size), data(2), root=last).wait()
    if rank == last:
        check(found, torch.cat(expected), "gather_single")
    ragged = [data(n + 1, seed=n) for n in range(size)]
    dist.reduce_scatter(part := torch.empty(rank + 1), ragged)
    check(part, list(map(total, ragged))[rank], "ragged reduce_scatter")
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            x, out = data(4, 3).requires_grad_(), torch.empty(3, 4 * size).requires_grad_()
            expected = torch.cat([data(4, 3)[:, :1], total(x)[:, 1:2], data(4, 3)[:, 2:]], dim=1)
            dist.all_gather_into_tensor(out.T, x)
            dist.all_gather_into_tensor(plain := torch.empty(4 * size, 3), data(4, 3), gloo)
            dist.all_reduce(x[:, 1])
            check([x, out.T], [expected, plain], "views")
    dist.destroy_process_group()


@pytest.mark.parametrize("size", [2, exhaustive(3)])
def test_every_call_gives_gloos_result(processes, size):
    check_ranks(processes, size, compare_with_gloo)


def test_a_subclass_is_reduced_in_place_and_a_dtensor_is_refused(processes):
    def main():
        import torch
        from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh

        from nexus_trio.lowlevel import as_array
        from support import cuda_on_cpu

        init()
        image = torch.ones(2).as_subclass(type("Image", (torch.Tensor,), {}))
        dist.all_reduce(image)
        dist.all_gather_into_tensor(both := image.repeat(2), image)
        assert (type(both).__name__, both.tolist()) == ("Image", [2] * 4)
        sharded = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (2,)), [Replicate()])
        dist.destroy_process_group()
        cuda_on_cpu.install()
        assert "to_local" in str(raised(as_array, sharded))

    check_ranks(processes, 2, main)
