"""Times an all-reduce of CUDA tensors over cuda_ipc, through host memory, and on Gloo.

python benchmarks/gpu.py [--ranks 2] [--rounds 7]

The three take turns in each round. A time is the slowest rank's, until the GPU has finished.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
import trio

from nexus_collectives import all_reduce, barrier
from nexus_trio import open_world

WAYS = {"cuda_ipc": "cuda_ipc,shm", "host": "shm", "Gloo": "shm"}  # With their transports.
WARM_UP, CALLS = 3, 10


async def run_rank(options: argparse.Namespace) -> None:
    async with open_world() as comm:
        on_gpu = options.device == "cuda"
        if on_gpu:
            torch.cuda.set_device(comm.local_rank % torch.cuda.device_count())
        if options.way == "Gloo":
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            store = f"file://{options.store}"
            dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)

        def settle() -> float:
            if on_gpu:
                torch.cuda.synchronize()
            return time.perf_counter()

        medians = []
        for nbytes in options.sizes:
            x, times = torch.empty(nbytes // 4, device=options.device), []
            for _ in range(WARM_UP + CALLS):
                x.fill_(1)
                settle()
                await barrier(comm)
                start = settle()
                if options.way == "Gloo":
                    dist.all_reduce(x)
                else:
                    await all_reduce(comm, x)
                times.append(await all_reduce(comm, settle() - start, "max"))
                assert bool((x == comm.size).all())
            medians.append(statistics.median(times[WARM_UP:]))

        if options.way == "Gloo":
            dist.destroy_process_group()
        direct = any(each.device_bytes_sent for each in comm.stats().values())
        assert direct == (on_gpu and options.way == "cuda_ipc"), "the data took another path"
        if comm.rank == 0:
            with open(options.report, "w") as report:  # noqa: ASYNC230
                json.dump(medians, report)


def measure(way: str, options: argparse.Namespace) -> list[float]:
    transports = WAYS[way] if options.device == "cuda" else "shm"
    with tempfile.TemporaryDirectory() as folder:
        launcher = ["-m", "nexus_trio", "run", "-n", str(options.ranks), "--transports", transports]
        files = ["--store", f"{folder}/store", "--report", f"{folder}/report"]
        rank = [__file__, *sys.argv[1:], "--way", way, *files]
        subprocess.run([sys.executable, *launcher, *rank], check=True)
        with open(f"{folder}/report") as report:
            return json.load(report)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 2**16, 2**20, 2**24, 2**27])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: a dry run")
    for internal in ("--way", "--store", "--report"):
        parser.add_argument(internal, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        trio.run(run_rank, options)
        return
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU, so there is nothing to measure")

    rounds = [{way: measure(way, options) for way in WAYS} for _ in range(options.rounds)]
    where = "no GPU: a dry run"
    if options.device == "cuda":
        where = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    print(
        f"float32 all-reduce in µs, {options.ranks} ranks, {where}, PyTorch {torch.__version__}\n"
    )
    print(f"| Bytes | {' | '.join(WAYS)} |\n|{'---:|' * (len(WAYS) + 1)}")
    for index, nbytes in enumerate(options.sizes):
        medians = [statistics.median(each[way][index] for each in rounds) for way in WAYS]
        print(f"| {nbytes:,} | {' | '.join(f'{each * 1e6:,.0f}' for each in medians)} |")


if __name__ == "__main__":
    main()
