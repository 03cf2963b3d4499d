"""The torch.distributed backend on CUDA tensors."""

# ruff: noqa: F821 (The ranks' functions see the prelude of torch_ranks.py.)

import pytest

from support.torch_ranks import check_ranks


def every_call():
    from support.gpus import open_gpu

    init()
    gloo = dist.new_group(backend="gloo")
    device = open_gpu(rank).put(0).device
    after, before = (rank + 1) % size, (rank - 1) % size

    def results(group, device):
        def data(*shape):
            count = torch.Size(shape).numel()
            return (torch.arange(count, device=device) % 7 + rank).float().view(shape)

        def rows(*shape):
            return list(data(size, *shape))

        found = []

        def call(function, output, *args, **options):
            function(output, *args, group=group, **options)
            found.append(output)

        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
            call(dist.all_reduce, data(300_001), op)
            call(dist.reduce_scatter, data(2, 3), rows(2, 3), op)
        for x in (data(), data(0, 2), data(5).bfloat16(), data(5).long()):
            call(dist.all_reduce, x)
        call(dist.all_reduce, data(4, 2).to_sparse(1))
        call(dist.all_reduce_coalesced, [data(3), data(2, 2)])
        call(dist.broadcast, data(3, 2), 1)
        dist.reduce(x := data(5), 1, group=group)
        dist.gather(data(2), gathered := rows(2) if rank == 1 else [], 1, group)
        found += [x if rank == 1 else [], gathered]
        call(dist.scatter, data(2), rows(2) if rank == 1 else None, 1)
        call(dist.all_gather, [data(3, 2).T for _ in range(size)], data(2, 3))
        call(dist.all_gather_into_tensor, data(2 * size, 3), data(2, 3))
        call(dist.reduce_scatter_tensor, data(2, 3), data(2 * size, 3))
        call(dist.all_to_all, rows(2), rows(2))
        call(dist.all_to_all_single, data(2 * size, 3), data(2 * size, 3))
        for source in (before, None):
            sending = dist.isend(data(200_000), after, group)
            call(dist.recv, data(200_000), source)
            sending.wait()
        future = dist.all_reduce(data(4), group=group, async_op=True).get_future()
        found.append(future.then(lambda done: 2 * done.value()[0]).wait())
        return found

    ours, theirs = results(None, device), results(gloo, "cpu")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
    dist.destroy_process_group()


@pytest.mark.parametrize("gpu", ["torch"], indirect=True)
def test_every_call_gives_gloos_result(processes, gpu):
    check_ranks(processes, 3, every_call, envs=[gpu] * 3)


def test_every_call_gives_gloos_result_on_cpu_tensors_that_pass_for_cuda_tensors(processes):
    check_ranks(processes, 3, every_call, envs=[{"TEST_GPU": "torch-on-cpu"}] * 3)


@pytest.mark.parametrize("gpu", ["torch"], indirect=True)
def test_ddp_on_a_stream_of_its_own_gives_gloos_gradients(processes, gpu):
    def main():
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        from support.gpus import open_gpu

        def gradients(group):
            torch.manual_seed(0)
            network = torch.nn.Linear(512, 512).cuda()
            model = torch.nn.parallel.DistributedDataParallel(network, process_group=group)
            model.register_comm_hook(group, fp16_compress_hook)
            gpu.keep_busy(0.3)
            model(torch.full((2, 512), rank + 1.0, device="cuda")).sum().backward()
            return [each.grad.cpu() for each in model.parameters()]

        init()
        gpu, gloo = open_gpu(rank), dist.new_group(backend="gloo")
        with gpu.new_stream():
            torch.testing.assert_close(gradients(dist.group.WORLD), gradients(gloo))
        dist.destroy_process_group()

    check_ranks(processes, 2, main, envs=[gpu] * 2)


def test_a_call_follows_the_callers_stream_and_a_timeout_does_not(processes):
    def main():
        from nexus_trio import CollectiveTimeout
        from support import cuda_on_cpu

        init()
        aside = dist.new_group(backend="gloo")
        cuda_on_cpu.install()
        moment, x = timedelta(seconds=0.2), torch.ones(3)
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            kernel = stream.block()
            work = dist.all_reduce(x, async_op=True)
        future = work.get_future()
        assert isinstance(raised(work.wait, moment), CollectiveTimeout)
        dist.barrier(aside)
        kernel.set()
        assert future.wait()[0].tolist() == [2, 2, 2]
        assert cuda_on_cpu.Future.made == ([x.device],)

        # The send is stuck behind a kernel of one stream, and so is the receive of another.
        with torch.cuda.stream(stream):
            kernel = stream.block()
            sending = dist.isend(x, 1 - rank)
        assert isinstance(raised(sending.wait, moment), CollectiveTimeout)
        assert isinstance(raised(dist.irecv(x, 1 - rank).wait, moment), CollectiveTimeout)
        assert not torch.cuda.current_stream().record_event().query(), "it may reuse `x` too soon"
        kernel.set()
        dist.destroy_process_group()
        assert not cuda_on_cpu.strays

    check_ranks(processes, 2, main)
