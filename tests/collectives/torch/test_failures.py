"""What goes wrong reaches a PyTorch script as our diagnosis, and nothing hangs."""

# ruff: noqa: F821 (The ranks' functions see the prelude of torch_ranks.py.)

import signal

from support.processes import finish
from support.torch_ranks import check_ranks, run_ranks, start_ranks


def test_a_mistake_fails_one_call_on_every_rank_and_the_next_works(processes):
    def main():
        import pickle

        from nexus_trio import CollectiveAborted, CollectiveMismatch, CollectiveTimeout

        def expect(kind, error, *phrases):
            assert isinstance(error, kind), repr(error)
            assert all(phrase in str(error) for phrase in phrases), str(error)
            dist.all_reduce(x := torch.ones(2))
            assert x.tolist() == [size, size]
            return error

        init()
        odd, both = torch.ones(3 if rank == 1 else 4), ["float32(3,)", "float32(4,)"]
        error = expect(CollectiveMismatch, raised(dist.all_reduce, odd), *both, "pid")
        assert isinstance(error, dist.DistBackendError)
        assert isinstance(pickle.loads(pickle.dumps(error)), CollectiveMismatch)
        work = dist.all_reduce(odd, async_op=True)
        early = work.get_future()
        expect(CollectiveMismatch, raised(work.wait), *both)
        assert work.is_completed() and not work.is_success()
        expect(RuntimeError, raised(early.wait), "CollectiveMismatch", *both)
        raised((work := dist.all_reduce(odd, async_op=True)).wait)
        expect(RuntimeError, raised(work.get_future().wait), "CollectiveMismatch", *both)
        error = raised(dist.barrier) if rank else raised(dist.broadcast, odd, 0)
        expect(CollectiveMismatch, error, "barrier()", "broadcast(")
        expect(CollectiveMismatch, raised(dist.all_reduce, odd.to_sparse()), "(3,)", "(4,)")

        # Arguments that only rank 1 gets wrong.
        x, out = torch.ones(size), torch.ones(size)
        for call, right, wrong, phrase in [
            (dist.all_to_all_single, (out, x), (out, x, None, [1, 1, 2]), "split as [1, 1, 2]"),
            (dist.all_gather_into_tensor, (out, x[:1]), (out, x), "does not hold"),
            (dist.reduce_scatter, (out[:1], list(x)), (out[:1], [x]), "each of 3 ranks"),
            (dist.all_reduce, (x,), (x.bool(), dist.ReduceOp.AVG), "mean of bool"),
        ]:
            error = raised(call, *(wrong if rank == 1 else right))
            expect((TypeError, ValueError) if rank == 1 else CollectiveAborted, error, phrase)

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        error = raised(loss.backward) if rank else raised(dist.barrier)
        expect(RuntimeError, error, "different calls", "barrier()", "all_reduce(")

        pair = dist.new_group([1, 2])
        if rank:
            error = raised(dist.all_reduce, odd, group=pair)
            assert "global ranks [1, 2]" in str(error)

        # Rank 2 is late. The others wait until their time is up, and then let it go on.
        def too_late(call, *args, **options):
            if rank == 2:
                dist.barrier()
            error = raised(call, *args, **options)
            if rank != 2:
                dist.barrier()
            return error

        hasty = dist.new_group(timeout=timedelta(seconds=3))
        error = too_late(dist.all_reduce, x, group=hasty)
        assert expect(CollectiveTimeout, error, "rank 2 (", "the timeout of").missing == (2,)
        hasty.set_timeout(timedelta(seconds=1))
        assert "no progress for 1 s" in str(too_late(dist.all_reduce, x, group=hasty))
        patient, moment = dist.new_group(), timedelta(seconds=0.1)
        error = too_late(dist.barrier, patient, timeout=moment)
        expect((CollectiveTimeout, CollectiveAborted), error)

        if rank == 0:
            work = dist.all_reduce(x := torch.ones(1), group=patient, async_op=True)
            assert "all_reduce on rank 0 was not done after 0.1 s" in str(raised(work.wait, moment))
            first, second = dist.irecv(out, 1), dist.irecv(out, 1)
            assert raised(second.wait, moment).missing == raised(first.wait, moment).missing == (1,)
            assert isinstance(raised(dist.recv, out, 1, hasty), CollectiveTimeout)
            dist.barrier()
            assert work.wait() and x.item() == size, "a collective outlasts a wait that timed out"
            assert "the buffer is float32(4,)" in str(raised(dist.recv, odd, 1))
            assert dist.recv(out, 1) == 1 and out.tolist() == [7] * size, "no message is lost"
        else:
            dist.barrier()
            dist.all_reduce(torch.ones(1), group=patient)
            if rank == 1:
                dist.send(torch.full((size,), 7.0), 0)
        dist.destroy_process_group()

    check_ranks(processes, 3, main)


def test_a_death_is_named_in_the_backward_pass_while_the_dead_ranks_child_lives(processes):
    def main():
        from nexus_trio import NexusError, PeerFailed
        from support import wait_until
        from support.processes import is_running

        init()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if not (child := os.fork()):
            assert isinstance(raised(dist.barrier), NexusError)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier()
        loss = model(torch.ones(2)).sum()
        if rank == 1:
            dist.recv(survivor := torch.tensor([0]), 0)
            if not os.fork():
                wait_until(lambda: not is_running(survivor.item()), 100)
                os._exit(0)
            dist.recv(torch.tensor([0]), 0)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.send(torch.tensor([os.getpid()]), 1)
        pending = dist.irecv(torch.ones(1), 1)
        dist.send(torch.tensor([0]), 1)
        assert "PeerFailed" in (text := str(raised(loss.backward))) and "has exited" in text
        for error in (raised(pending.wait), raised(dist.barrier)):
            assert isinstance(error, PeerFailed) and (error.ranks, error.kind) == ((1,), "exited")

    survivor, victim = run_ranks(processes, 2, main)
    assert (survivor.returncode, victim.returncode) == (0, -signal.SIGKILL), survivor.stderr


def test_a_script_that_ends_early_is_reported_with_its_reason(processes):
    def main():
        from nexus_trio import PeerFailed, RemoteError

        init()
        groups = {other: dist.new_group([0, other]) for other in (1, 2, 3)}
        dist.barrier()
        if rank == 1:
            raise KeyError("nothing catches this")
        if rank == 2:
            try:
                raise KeyError("this passes a finally")
            finally:
                dist.destroy_process_group()
        if rank == 3:
            dist.irecv(torch.ones(1), 0)
            return
        errors = {other: raised(dist.barrier, group) for other, group in groups.items()}
        assert isinstance(errors[1], RemoteError) and "nothing catches this" in str(errors[1])
        assert isinstance(errors[2], RemoteError) and "this passes a finally" in str(errors[2])
        assert isinstance(errors[3], PeerFailed) and "its script has ended" in str(errors[3])

    results = run_ranks(processes, 4, main)
    assert [each.returncode for each in results] == [0, 1, 1, 0], results[0].stderr
    assert all("ProcessFailed" not in each.stderr for each in results)


def test_ctrl_c_ends_a_rank_that_waits_and_the_other_hears_of_it(processes):
    def main():
        init()
        if rank == 0:
            work = dist.barrier(async_op=True)
            print(flush=True)
            work.wait()
        print(raised(dist.recv, torch.ones(1), 0))

    waiter, other = start_ranks(processes, 2, main)
    waiter.stdout.readline()
    waiter.send_signal(signal.SIGINT)
    assert finish(waiter).returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in finish(other).stdout
