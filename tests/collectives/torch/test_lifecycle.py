"""How the backend is loaded, how its ranks meet, and how its groups end."""

# ruff: noqa: F821 (The ranks' functions see the prelude of torch_ranks.py.)

import sys
import types

import pytest

from nexus_collectives._torch import register
from support.docs_code import write_files
from support.processes import finish
from support.torch_ranks import ENV, check_ranks, run_ranks


def test_importing_torch_loads_two_small_modules_and_changes_no_other_backend(processes):
    def main():
        ours = {name for name in sys.modules if name.startswith(("nexus", "trio", "msgspec"))}
        assert ours == {"nexus_collectives", "nexus_collectives._torch"}
        assert dist.Backend.backend_capability["nexus"] == ["cpu", "cuda"]
        init("cpu:gloo")
        assert dist.group.WORLD.name() == "gloo"
        group = dist.new_group(backend="nexus")
        dist.all_reduce(x := torch.ones(1), group=group)
        assert (x.item(), group.name()) == (size, "nexus")
        dist.destroy_process_group()

        # Only a new interpreter takes PyTorch apart as it exits, here with a call under way.
        dist.init_process_group("nexus", store=dist.HashStore(), rank=0, world_size=1)
        future = dist.all_reduce(torch.ones(2_000_000), async_op=True).get_future()
        future.then(lambda done: print(done.value()[0].sum().item()))

    (result,) = check_ranks(processes, 1, main, fresh=True)
    assert (result.stdout, result.stderr) == ("2000000.0\n", "")


def test_the_interpreter_outlasts_a_callbacks_thread_that_is_freeing_a_tensor(processes):
    def main():
        import threading
        import weakref

        dropped, freeing = threading.Event(), threading.Event()

        def free(_):  # Called by the tensor's destructor, which can be preempted for as long.
            freeing.set()
            time.sleep(0.3)
            print("freed")

        init()
        store = dist.group.WORLD.get_group_store()
        if rank == 0:
            work = dist.all_reduce(x := torch.ones(1), async_op=True)
            watch = weakref.ref(x, free)
            work.get_future().then(lambda _: dropped.wait())
            del work, x
            store.set("has its future", "")
        else:
            store.wait(["has its future"])
            dist.all_reduce(torch.ones(1))
        dist.barrier()  # After this, the loop has let go of the first call too.
        dropped.set()
        assert rank or (freeing.wait(60) and watch() is None)

    first, _ = check_ranks(processes, 2, main)
    assert (first.stdout, first.stderr) == ("freed\n", "")


def test_a_pytorch_that_does_not_fit_can_still_be_imported(monkeypatch):
    def stand_in(**names):
        distributed = types.SimpleNamespace(**names)
        monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(distributed=distributed))
        monkeypatch.setitem(sys.modules, "torch.distributed", distributed)

    stand_in(is_available=lambda: False)
    register()
    stand_in(is_available=lambda: True)
    with pytest.warns(UserWarning, match="does not fit this PyTorch"):
        register()


def test_groups_come_and_go_on_one_store_and_leave_nothing_behind(processes):
    def main():
        import threading

        import psutil

        from nexus_trio import CollectiveTimeout, NexusError

        def check(group=None):
            dist.all_reduce(x := torch.ones(1), group=group)
            assert x.item() == size

        def open_world(seconds=60):
            dist.init_process_group("nexus", None, timedelta(seconds=seconds), size, rank, store)

        me = psutil.Process()
        store = dist.FileStore(os.environ["STORE"].removeprefix("file://"))
        for turn in range(2):  # Each comes alone at first, and leaves its entries in the store.
            if rank == turn:
                error = raised(open_world, seconds=0.2)
                assert isinstance(error, CollectiveTimeout) and error.missing == (1 - rank,)
                store.set(f"turn {turn}", "")
            store.wait([f"turn {turn}"])
        descriptors = []
        for _ in range(3):
            open_world()
            groups = [dist.new_group(), dist.new_group(use_local_synchronization=True)]
            for group in groups:
                check(group)
            listening = [each for each in me.net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
            for group in groups[:: 1 if rank else -1]:
                dist.destroy_process_group(group)
            assert isinstance(raised(groups[0].barrier), NexusError)
            check()
            unanswered = dist.irecv(torch.ones(1), 1 - rank)
            unfinished = dist.all_reduce(x := torch.ones(2_000_000), async_op=True)
            dist.destroy_process_group()
            assert unfinished.is_completed() and x.min() == size
            assert isinstance(raised(unanswered.wait), NexusError)
            assert threading.active_count() == 1
            descriptors.append(me.num_fds())
        assert len(set(descriptors)) == 1, descriptors

        open_world()
        alone = dist.new_group([0])
        if rank == 0:
            dist.barrier(alone)
            time.sleep(3)  # The wait that the other rank measures.
        before = time.process_time()
        check()
        assert time.process_time() - before < 0.1, "waiting should take almost no processor time"

        # The script ends without destroying anything, and with calls and callbacks under way.
        future = dist.all_reduce(torch.ones(2_000_000), async_op=True).get_future()
        future.then(lambda done: print(done.value()[0].sum().item()))

    for result in check_ranks(processes, 2, main):
        assert (result.stdout, result.stderr) == ("4000000.0\n", "")


def test_forked_ranks_that_end_without_atexit_still_finish_their_calls(processes):
    def main():
        import multiprocessing

        def run(rank):
            dist.init_process_group("nexus", os.environ["STORE"], rank=rank, world_size=3)
            work = dist.all_reduce(x := torch.ones(5_000_000), async_op=True)
            if rank == 0:
                assert work.wait() and x.min() == 3

        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=run, args=(each,)) for each in range(3)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0, 0, 0]

    check_ranks(processes, 1, main)


def test_the_key_stays_out_of_the_store_and_a_wrong_one_fails_every_rank(processes, tmp_path):
    def main():
        print(type(error := raised(init)).__name__, error)

    homes = [{"XDG_CONFIG_HOME": str(tmp_path / f"home{rank}")} for rank in range(2)]
    (tmp_path / "store").touch()
    (tmp_path / "kept").hardlink_to(tmp_path / "store")  # PyTorch removes the file.
    first, second = run_ranks(processes, 2, main, envs=homes, store=f"file://{tmp_path}/store")
    assert first.stdout.startswith("PeerFailed rank 0 ("), first.stderr
    assert second.stdout.startswith("AuthError rank 1 ("), second.stderr
    assert all("different cluster key" in each.stdout for each in (first, second))
    written = (tmp_path / "kept").read_bytes()
    keys = [path.read_bytes().strip() for path in tmp_path.glob("home*/nexus-trio/key")]
    assert len(keys) == 2 and b"guest" in written and not any(key in written for key in keys)


def test_ranks_on_several_hosts_meet_through_any_store(processes, hosts):
    def main(urls, addresses):
        for url in urls:
            if url is urls[-1]:  # All ranks of a host and all their groups inherit the same port.
                os.environ["NEXUS_TRIO_LISTEN"] = "0.0.0.0:29600"
                os.environ["NEXUS_TRIO_ADVERTISE"] = f"{addresses[rank]}:29600"
            dist.init_process_group("nexus", url, timedelta(seconds=60), size, rank)
            for ranks in ([0, 1, 2], [1, 2], [2, 0]):
                group = dist.new_group(ranks, sort_ranks=False)
                if rank in ranks:
                    dist.all_reduce(x := torch.full((300_000,), rank), group=group)
                    assert (x == sum(ranks)).all()
            dist.barrier()
            dist.destroy_process_group()

    a, b = hosts.add(2)
    a.resolve({a.name: "127.0.1.1", b.name: b.address})  # As on Debian.
    b.resolve({a.name: a.address, b.name: "127.0.1.1"})
    urls = [f"tcp://{a.address}:29500", f"tcp://{a.name}:29501", f"tcp://[{a.address6}]:29502"]
    urls += [f"file://{processes.folder}/{name}" for name in ("store", "another")]
    addresses, under = zip(*[(host.address, host.under) for host in (a, a, b)], strict=True)
    check_ranks(processes, 3, main, urls, addresses, under=under)


def test_the_example_in_the_docs_runs(processes):
    (script,) = write_files("pytorch-backend.md", processes.folder)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = finish(processes.start(*torchrun, "--nproc-per-node=2", script, env=ENV))
    assert result.returncode == 0, result.stderr
    first, second = result.stdout.splitlines()
    assert first == second
