"""The gradients travel while the backward pass goes on."""

# ruff: noqa: F821 (The ranks' functions see the prelude of processes.py.)


def test_the_last_layers_are_summed_before_the_first_has_its_gradient(processes):
    def main():
        import torch

        from nexus_elastic.pytorch import open_run
        from support import wait_until

        def sent():
            return run._loop.member.comm.stats()[1 - run.rank].bytes_sent

        def wait_for_transfer(gradient):
            if run.steps >= 2 and batch[0, 0] % 4 > 1:  # The ranks know the layout by then.
                wait_until(lambda: sent() > before + 4 * MiB, 60)
                overlaps.append(run.steps)

        os.sched_getaffinity = lambda _: range(64)  # With few cores the gradients are not streamed.
        model = torch.nn.Sequential(*[torch.nn.Linear(1000, 1000) for _ in range(4)])
        model[0].weight.register_hook(wait_for_transfer)
        rows, overlaps = torch.arange(32.0)[:, None].expand(-1, 1000), []
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        with open_run(global_batch=8, config=config_for("tcp")) as run:
            *_, loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(rows, 2))
            for _ in run.epochs(1):
                for batch in loader:
                    before = sent()
                    model(batch).mean().backward()
                    optimizer.step()
        assert overlaps == [2, 3]

    processes.check(2, main)
