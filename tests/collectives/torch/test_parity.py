"""What scripts and libraries count on from Gloo, beyond the results of its calls."""

# ruff: noqa: F821 (The ranks' functions see the prelude of torch_ranks.py.)

import pytest

from support.torch_ranks import check_ranks


def test_tensors_stay_resizable_and_autograd_notices_what_it_does_on_gloo(processes):
    def main():
        def versions(group):
            other, root = 1 - rank, {"group": group, "group_dst": 0}
            calls = [
                lambda a, *_: dist.all_reduce(a, group=group),
                lambda a, *_: dist.all_reduce(a, dist.ReduceOp.AVG, group),
                lambda a, b, *_: dist.all_reduce_coalesced([a, b], group=group),
                lambda a, *_: dist.broadcast(a, 0, group),
                lambda a, *_: dist.reduce(a, **root),
                lambda a, b, c, _: dist.all_gather([a, b], c, group),
                lambda a, b, c, _: dist.all_gather_coalesced([[a], [b]], [c], group),
                lambda a, b, *_: dist.all_gather_single(a, b[:1], group),
                lambda a, b, c, _: dist.gather(c, None if rank else [a, b], **root),
                lambda a, b, c, _: dist.scatter(c, None if rank else [a, b], 0, group),
                lambda a, b, c, _: dist.reduce_scatter(c, [a, b], group=group),
                lambda a, b, *_: dist.reduce_scatter_single(a[:1], b, group=group),
                lambda a, b, c, d: dist.all_to_all([a, b], [c, d], group),
                lambda a, b, *_: dist.all_to_all_single(a, b, group=group),
                lambda a, *_: (dist.recv if rank else dist.send)(a, other, group),
            ]
            found = []
            for call in [each for each in calls for _ in range(4)]:  # Some are repeated in C.
                call(*(tensors := [torch.ones(2) for _ in range(4)]))
                found.append([each._version > 0 for each in tensors])
                for each in tensors:
                    each.untyped_storage().resize_(0)
            return found

        init()
        assert versions(None) == versions(dist.new_group(backend="gloo"))

    check_ranks(processes, 2, main)


def test_integers_are_averaged_towards_zero_without_overflow(processes):
    def main():
        init()
        average, expected = dist.ReduceOp.AVG, [125, -3, 0]
        for dtype in (torch.int8, torch.int64):
            a, b, c, d = (
                torch.tensor([125 + rank, -3 - rank, rank], dtype=dtype) for _ in range(4)
            )
            half, part = torch.tensor([0.5 * rank]), torch.empty(3, dtype=dtype)
            dist.reduce_scatter_single(part, d.repeat(2), average)
            dist.all_reduce(a, average)
            dist.all_reduce_coalesced([b], average)
            dist.reduce(c, 0, average)
            dist.all_reduce(half, average)
            assert [x.tolist() for x in (a, b, part)] == [expected] * 3 and half.item() == 0.25
            assert c.tolist() == (d.tolist() if rank else expected)

    check_ranks(processes, 2, main)


def test_join_compile_and_sharding_give_gloos_results(processes):
    def main():
        import gc

        from torch.distributed._shard import sharded_tensor
        from torch.distributed._shard.sharding_spec import ChunkShardingSpec
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.nn.parallel import DistributedDataParallel

        def network():
            torch.manual_seed(0)
            return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))

        def train(model, steps):
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(steps):
                loss = model(torch.full((2, 4), rank + step / 4)).square().mean()
                gc.collect(0)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        def uneven(group):
            model = DistributedDataParallel(network(), process_group=group)
            with model.join(divide_by_initial_world_size=False):
                train(model, 2 + 2 * rank)
            return model.state_dict()

        def compiled(group):
            def exchange(x, y):
                ops = [
                    dist.P2POp(op, z, 1 - rank, group)
                    for op, z in [(dist.isend, x), (dist.irecv, y)]
                ]
                for work in dist.batch_isend_irecv(ops):
                    work.wait()
                return y + 1

            model = DistributedDataParallel(network(), process_group=group)
            train(torch.compile(model, backend="aot_eager"), 2)
            got = torch.compile(exchange, backend="aot_eager")(
                torch.tensor([rank]), torch.tensor([9])
            )
            return [model.state_dict(), got]

        def fully_sharded(group):
            model = FullyShardedDataParallel(network(), group, device_id=torch.device("cpu"))
            train(model, 2)
            return list(model.parameters())

        def gathered(group):
            spec = ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
            sharded = sharded_tensor.full(
                spec, (4, 2), rank, dtype=torch.float32, process_group=group
            )
            sharded.gather(0, whole := None if rank else torch.empty(4, 2))
            return whole

        init()
        groups = dist.group.WORLD, dist.new_group(backend="gloo")
        for case in (uneven, compiled, fully_sharded, gathered):
            torch.testing.assert_close(*map(case, groups), rtol=0, atol=0)

    check_ranks(processes, 2, main)


def test_the_profiler_sees_each_call_for_as_long_as_it_takes(processes):
    def main():
        init()
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
            work = dist.irecv(torch.ones(1), 1 - rank)
            dist.barrier()
            dist.send(torch.ones(1), 1 - rank)
            work.wait()
        times = {x.name: x.time_range for x in profile.events() if x.name.startswith("nexus:")}
        assert sorted(times) == ["nexus:all_reduce", "nexus:barrier", "nexus:recv", "nexus:send"]
        assert times["nexus:recv"].end > times["nexus:barrier"].start

    check_ranks(processes, 2, main)


def test_groups_share_links_and_a_thread_and_end_by_themselves(processes):
    def main():
        import threading

        import psutil

        from nexus_trio import PeerFailed

        def costs():
            dist.barrier()
            return psutil.Process().num_fds(), threading.active_count()

        def check(group, expected):
            for _ in range(4):
                dist.all_reduce(x := torch.tensor([rank]), group=group)
                assert x.item() == expected

        init()
        before, pair = costs(), [0, 2]
        groups = [dist.new_group() for _ in range(20)]
        for group in groups:
            check(group, 3)
        split = groups[0].split_group(pair)
        assert (split is None) == (rank == 1) and costs() == before
        if rank in pair:
            check(split, 2)
        for _ in range(3):  # PyTorch gives each the same name.
            check(again := dist.new_group(use_local_synchronization=True), 3)
            dist.destroy_process_group(again)
        if rank == 0:
            sending = dist.isend(torch.ones(20_000_000), 1, groups[1])
            dist.destroy_process_group(groups[1])
        else:
            for _ in range(2):
                assert isinstance(error := raised(check, groups[1], 3), PeerFailed), error
            assert "it has destroyed the group" in str(error)
        if rank == 1:
            dist.recv(x := torch.zeros(20_000_000), 0, groups[1])
            assert x.min() == 1
        check(groups[2], 3)
        assert rank or sending.wait()

    check_ranks(processes, 3, main)


def test_only_its_own_timeout_ends_a_wait_for_a_silent_rank(processes):
    def main():
        from nexus_trio import CollectiveTimeout

        init()
        dist.all_gather_object(pids := [None, None], os.getpid())
        hasty = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            os.kill(pids[1], signal.SIGSTOP)
            work = dist.barrier(async_op=True)
            error = raised(dist.barrier, hasty)
            assert isinstance(error, CollectiveTimeout) and "does not answer" in str(error)
            os.kill(pids[1], signal.SIGCONT)
            work.wait()
        else:
            dist.barrier()

    check_ranks(processes, 2, main, envs=[{"NEXUS_TRIO_STALL_TIMEOUT": "0.2"}] * 2)


def test_small_blocking_calls_stay_right_in_the_callers_thread(processes):
    """The groups, the kinds of call and the ranks' pauses are mixed, and one rank then dies."""

    def main():
        import random

        from nexus_trio import CollectiveMismatch, PeerFailed

        init()
        groups, dice, own = [None, dist.new_group()], random.Random(0), random.Random(rank)
        world, lent = dist.group.WORLD.channel.world, 0
        for count in range(3000):
            group, x = dice.choice(groups), torch.full((2,), float(count + rank))
            if own.random() < 0.01:
                time.sleep(own.choice([0.001, 0.03]))
            match dice.randrange(20):
                case 0:
                    dist.all_reduce(x, group=group, async_op=True).wait()
                case 1:
                    dist.barrier(group)
                    continue
                case 2:
                    error = raised(dist.all_reduce, x[: 1 + rank], group=group)
                    assert isinstance(error, CollectiveMismatch), error
                    continue
                case 3:
                    dist.broadcast(x, 1, group)
                    x += count
                case _:
                    dist.all_reduce(x, group=group)
            assert x.tolist() == [2 * count + 1] * 2
            lent += world._has_lent
        assert lent or not os.environ.get("REQUIRE_C_MODULE")
        if rank:
            os._exit(0)
        assert isinstance(raised(dist.all_reduce, x), PeerFailed)

    check_ranks(processes, 2, main)


def test_repeated_calls_tell_views_of_one_address_apart(processes):
    def main():
        init()
        base = torch.zeros(8)
        views = [base[:4], base[::2], base[:4].view(torch.int32), base[:4].view(2, 2).T, base[0]]
        views += [base[:0], base[4:], base[:2].view(torch.bfloat16), base[:4].view(2, 2)]
        for view in views * 30:
            values = torch.arange(view.numel()).view(view.shape)
            base.zero_()
            view.copy_(3 * values)
            expected = base.clone()
            view.copy_((rank + 1) * values)
            dist.all_reduce(view)
            assert torch.equal(base.view(torch.int32), expected.view(torch.int32))
        options = dist.AllreduceOptions()
        options.asyncOp = False
        for _ in range(30):
            work = dist.group.WORLD.allreduce([x := torch.ones(2)], options)
            assert work.wait() and work.is_completed() and work.is_success()
            assert work.get_future().wait()[0] is work.result()[0] is x and x.tolist() == [2, 2]
        base.untyped_storage().resize_(0)
        assert "freed" in str(raised(dist.all_reduce, views[6]))

    check_ranks(processes, 2, main)


def test_a_signals_handler_may_use_the_group_and_destroy_it(processes):
    def main():
        def on_alarm(*_):
            dist.all_reduce(x := torch.ones(1), group=own)
            assert x.item() == 1
            if len(alarms) == 40:
                dist.destroy_process_group()
                os._exit(0)
            alarms.append(signal.setitimer(signal.ITIMER_REAL, 0.003))

        init(seconds=5)
        alarms, own = [], [dist.new_group([each]) for each in range(size)][rank]
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0.003)
        raised(lambda: [dist.all_reduce(torch.zeros(2)) for _ in iter(int, 1)])

    check_ranks(processes, 2, main)


def test_a_call_that_a_handler_has_interrupted_writes_no_more(processes):
    def main():
        def on_alarm(*_):
            raise TimeoutError

        init()
        x = torch.ones(2)
        if rank:
            dist.recv(torch.zeros(1), 0)
        else:
            signal.signal(signal.SIGALRM, on_alarm)
            signal.setitimer(signal.ITIMER_REAL, 0.5)
        assert ("gave up" if rank else "TimeoutError") in repr(raised(dist.all_reduce, x))
        x.fill_(10)
        if not rank:
            dist.send(torch.zeros(1), 1)
        dist.all_reduce(x)
        assert x.tolist() == [20, 20]

    check_ranks(processes, 2, main)


def test_no_call_reads_freed_memory_or_pairs_with_another_kind(processes):
    def main():
        init()
        whole, part = torch.zeros(2**23), torch.full((2**22,), rank + 1.0)
        if rank:
            dist.recv(torch.zeros(1), 0)
        work = dist.all_gather_single(whole, part, async_op=True)
        part.data = torch.zeros(1)
        if not rank:
            dist.send(torch.zeros(1), 1)
        assert dist.Work.unbox(work.boxed()).wait() and whole.unique().tolist() == [1, 2]

        (freed := torch.ones(4)).untyped_storage().resize_(16 * rank)
        assert "freed" in str(raised(dist.all_reduce, freed))
        op = dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM
        assert "different calls" in str(raised(dist.all_reduce, torch.tensor([4]), op))
        raised(dist.group.WORLD.allgather, [[None, None]], [part])
        dist.barrier()

    check_ranks(processes, 2, main)


def test_a_subgroups_long_timeout_holds_beside_a_short_one_and_at_the_end(processes):
    def main():
        init()
        patient = dist.new_group(timeout=timedelta(seconds=60))
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        time.sleep(1.5 * rank)
        work = dist.all_reduce(x := torch.ones(1), group=patient, async_op=True)
        dist.destroy_process_group()
        assert work.wait() and x.item() == 2

    check_ranks(processes, 2, main)


def test_mixed_backends_and_an_old_pytorch_are_refused(processes):
    def main():
        for backends in ("cpu:gloo,cuda:nexus", "cpu:nexus,cuda:nccl"):
            error = raised(dist.init_process_group, backends, None, None, 1, 0, dist.HashStore())
            assert "cannot mix 'nexus' with another backend" in str(error)
        present, torch.__version__ = torch.__version__, type(torch.__version__)("2.9.1+cpu")
        assert "needs PyTorch 2.13 or later, and this is 2.9.1" in str(raised(init))
        torch.__version__ = present
        init("cpu:nexus,cuda:nexus")
        dist.barrier()

    check_ranks(processes, 1, main)


@pytest.mark.parametrize("backend", ["nexus", "gloo"])
def test_our_launcher_starts_a_script_for_torchrun_on_two_hosts(processes, hosts, backend):
    from support import KEY
    from support.processes import finish

    (script := processes.folder / "script.py").write_text(
        "import os, torch, torch.distributed as dist\n"
        f"dist.init_process_group({backend!r})\n"
        "dist.all_reduce(x := torch.ones(1))\n"
        "names = 'RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE GROUP_RANK'.split()\n"
        "print(int(x), dist.is_torchelastic_launched(), *(os.environ[name] for name in names))\n"
        "dist.destroy_process_group()\n"
    )
    machines = hosts.add(2)
    run = [
        "-m",
        "nexus_trio",
        "run",
        "-n2",
        "--hosts=2",
        f"--rendezvous={machines[0].address}:29400",
    ]
    env = {"NEXUS_TRIO_KEY": KEY, "GLOO_SOCKET_IFNAME": "eth0"}
    jobs = [
        processes.start(*run, f"--host-rank={number}", script, env=env, under=host.under)
        for number, host in enumerate(machines)
    ]
    ends = [finish(each) for each in jobs]
    assert sorted("".join(each.stdout for each in ends).splitlines()) == [
        f"[{rank}] 4 True {rank} {rank % 2} 4 2 {rank // 2}" for rank in range(4)
    ], [each.stderr for each in ends]
