"""The `ProcessGroup`: each of PyTorch's calls in terms of ours.

The methods' names and arguments are PyTorch's. Each returns at once, with a `Work`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nexus_trio import Communicator, NexusError

from .._all_reduce import all_reduce
from .._barrier import barrier
from .._broadcast import broadcast
from .._gather import all_gather, gather
from .._many import all_reduce_many
from .._reduce import reduce, reduce_scatter
from .._scatter import all_to_all, scatter
from . import DEVICES, NAME
from .aliases import as_host_array, borrow
from .channel import Channel
from .errors import for_pytorch
from .meeting import meet
from .overloads import eager, overloaded
from .streams import order_after_caller
from .tensors import (
    OPERATORS,
    add_reduction,
    check_multiple,
    flat,
    flat_output,
    is_integer_average,
    only,
    operator_for,
    part_lengths,
    scaled,
    store,
    store_copies,
    sum_sparse,
)
from .work import Work, WorkQueue
from .world import close_all, current_failure

Tensors = list[Tensor]

_COLLECTIVES = WorkQueue("collective")
_NONE = timedelta(0)


def open_group(options: Any) -> "NexusGroup":
    """Under a default group of ours, it shares that one's links and thread."""
    ranks, rank = options.global_ranks_in_group, options.group_rank  # The default group has none.
    timeout, default = options.timeout.total_seconds(), dist.group.WORLD
    if ranks and isinstance(default, NexusGroup):
        channel = default.channel.split(ranks, options.group_id, timeout)
    else:
        try:
            world = meet(options.store, rank, options.group_size, timeout)
        except NexusError as error:
            raise for_pytorch(error, ranks) from error.__cause__
        channel = Channel(world, range(options.group_size), rank, ranks, timeout)
    return NexusGroup(channel, options.store, options.group_id)


class NexusGroup(dist.ProcessGroup):  # type: ignore[misc]
    supports_splitting = supports_coalescing = False

    def __init__(self, channel: Channel, store: dist.Store, name: str) -> None:
        # The form that takes a store refuses subclasses.
        super().__init__(channel.rank, len(channel.ranks))
        self.channel = channel
        self._store = store
        self._name = name
        self._description = ""

    def shutdown(self) -> None:
        """Only the default group waits, so ranks may destroy their other groups in any order."""
        if self.channel.is_default:
            close_all(current_failure())
        else:
            self.channel.close(current_failure())

    def set_timeout(self, timeout: timedelta) -> None:
        self.channel.set_timeout(timeout.total_seconds())

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "NexusGroup | None":
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{sorted(ranks)}"
        seconds = timeout.total_seconds() if timeout else self.channel.timeout
        channel = self.channel.split(sorted(ranks), name, seconds)
        group = NexusGroup(channel, dist.PrefixStore(f"{name}/", self._store), name)
        group.setGroupDesc(group_desc or "")
        return group

    def merge_remote_group(self, *args: object, **options: object) -> None:
        raise NotImplementedError(f"a {NAME!r} group cannot be merged with another")

    def abort(self) -> None:
        self.channel.close(RuntimeError("the process group was aborted"))
        if self.channel.is_whole_world:
            self.channel.world.join()

    # PyTorch keeps these in a group's C++ backends, of which a group in Python has none.

    def splitGroup(self, *args: Any) -> "NexusGroup | None":
        return self.split_group(*args)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, DEVICES))

    def _get_backend(self, device: torch.device) -> "NexusGroup":
        return self

    get_backend = _get_backend

    # Reductions

    @overloaded(1, "op", listed=True)
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        op = OPERATORS.get(opts.reduceOp.op)
        if op != "mean" and (work := self._repeat(tensors, opts, "all_reduce", op, "auto")):
            return work
        with self._collective("all_reduce", tensors, tensors, opts) as work:
            tensor = only(tensors)
            op, factor = operator_for(opts)
            work.overwritten = tensors if op == "mean" else []
            if tensor.is_sparse:
                if op != "sum" or factor is not None:
                    raise ValueError("sparse tensors can only be summed")
                work.add(sum_sparse, tensor)
            elif factor is None and not is_integer_average(tensor, op):
                work.add(all_reduce, as_host_array(tensor), op)
            else:
                add_reduction(work, all_reduce, scaled(tensor, factor), op, out=tensor)
        return work

    @overloaded(1, "op")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        with self._collective("all_reduce_coalesced", tensors, tensors, opts, copies=True) as work:
            op, factor = operator_for(opts)
            for tensor in tensors if factor is not None else ():
                store(tensor, scaled(tensor, factor))
            if any(is_integer_average(tensor, op) for tensor in tensors):
                for tensor in tensors:
                    add_reduction(work, all_reduce, tensor, op, out=tensor)
            else:
                work.add(all_reduce_many, tensors, op)
        return work

    @overloaded(1, "root", "op", listed=True)
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        with self._collective("reduce", tensors, tensors, opts) as work:
            tensor = only(tensors)
            op, factor = operator_for(opts)
            add_reduction(work, reduce, scaled(tensor, factor), op, opts.rootRank, out=tensor)
        return work

    @overloaded(2, "op", listed=True)
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._collective("reduce_scatter", outputs, outputs, opts, copies=True) as work:
            op, factor = operator_for(opts)
            parts = [flat(scaled(part, factor)) for part in only(inputs)]
            if len(parts) != self.size():
                raise ValueError(f"expected a tensor for each of {self.size()} ranks: {len(parts)}")
            out = flat_output(only(outputs), work)
            if len({len(part) for part in parts}) == 1:
                add_reduction(work, reduce_scatter, torch.cat(parts), op, out=out)
            else:
                for root, part in enumerate(parts):
                    add_reduction(work, reduce, part, op, root, out=out)
        return work

    @overloaded(2, "op")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts=opts)

    @overloaded(2, "op")
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        with self._collective("reduce_scatter_tensor", outputs, inputs, opts, copies=True) as work:
            op, factor = operator_for(opts)
            for part, whole in zip(outputs, inputs, strict=True):
                check_multiple(whole, part, self.size())
                source = flat(scaled(whole, factor))
                add_reduction(work, reduce_scatter, source, op, out=flat_output(part, work))
        return work

    # Collectives that only move data

    @overloaded(0)
    def barrier(self, opts: Any) -> Work:
        if work := self._repeat([], opts, "barrier"):
            return work
        with self._collective("barrier", [], [], opts) as work:
            work.add(barrier)
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier here names all the ranks that it has waited for in vain."""
        self.barrier(timeout=timeout).wait()

    @overloaded(1, "root", listed=True)
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        if work := self._repeat(tensors, opts, "broadcast", opts.rootRank):
            return work
        with self._collective("broadcast", tensors, tensors, opts) as work:
            work.add(broadcast, as_host_array(only(tensors)), opts.rootRank)
        return work

    @overloaded(2, listed=True)
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_gather", _joined(outputs), inputs, opts, copies=True) as work:
            out = [flat_output(each, work) for each in only(outputs)]
            work.add(all_gather, flat(only(inputs)), out=out)
        return work

    @overloaded(2)
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._collective(
            "all_gather_coalesced", _joined(outputs), inputs, opts, copies=True
        ) as work:
            for tensor, *by_rank in zip(inputs, *outputs, strict=True):
                out = [flat_output(each, work) for each in by_rank]
                work.add(all_gather, flat(tensor), out=out)
        return work

    @overloaded(2)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts=opts)

    @overloaded(2)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_gather_into_tensor", outputs, inputs, opts, copies=True) as work:
            for whole, part in zip(outputs, inputs, strict=True):
                check_multiple(whole, part, self.size())
                rows = flat_output(whole, work).view(self.size(), part.numel())
                work.add(all_gather, flat(part), out=rows)
        return work

    @overloaded(2, "root", listed=True)
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._collective(
            "gather", by_rank := _joined(outputs), inputs, opts, copies=True
        ) as work:
            out = [flat_output(each, work) for each in by_rank]
            work.add(gather, flat(only(inputs)), opts.rootRank, out=out)
        return work

    @overloaded(2, "root")
    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        outputs = [output] if opts.rootRank == self.rank() else []
        with self._collective("gather", outputs, [input], opts, copies=True) as work:
            rows = []
            if outputs:
                check_multiple(output, input, self.size())
                rows = list(flat_output(output, work).view(self.size(), input.numel()))
            work.add(gather, flat(input), opts.rootRank, out=rows)
        return work

    @overloaded(2, "root", listed=True)
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._collective("scatter", outputs, outputs, opts) as work:
            parts = list(map(flat, _joined(inputs)))
            work.add(scatter, parts, opts.rootRank, out=flat_output(only(outputs), work))
        return work

    @overloaded(2)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_to_all", outputs, inputs, opts, copies=True) as work:
            out = [flat_output(each, work) for each in outputs]
            work.add(all_to_all, list(map(flat, inputs)), out=out)
        return work

    @overloaded(4)
    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any,
    ) -> Work:
        with self._collective("all_to_all_single", [output], [input], opts) as work:
            parts = flat(input).split(part_lengths(input, input_rows, self.size()))
            out = flat_output(output, work).split(part_lengths(output, output_rows, self.size()))
            work.add(all_to_all, parts, out=out)
        return work

    # Their older names, which libraries still call.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    gather_into_tensor = gather_single
    alltoall_base = all_to_all_single

    # Messages

    @eager
    def send(self, tensors: Tensors, dest: int, tag: int) -> Work:
        work = Work(
            self.channel,
            f"send to rank {dest} with tag {tag}",
            WorkQueue("send", dest, tag),
            tensors,
        )
        message = flat(only(tensors))
        work.add(lambda comm: comm.send(message, dest, tag=tag))
        return self._submit(work, tensors)

    @eager
    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        name = f"recv from rank {source} with tag {tag}"
        work = Work(self.channel, name, WorkQueue("recv", source, tag), tensors)
        buffer = flat_output(only(tensors), work)
        work.add(lambda comm: comm.recv_into(buffer, source, tag=tag))
        return self._submit(work, tensors)

    @eager
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        work = Work(
            self.channel,
            f"recv from any rank with tag {tag}",
            WorkQueue("recv", None, tag),
            tensors,
        )
        tensor = only(tensors)

        async def receive(comm: Communicator) -> None:
            work.source, message = await comm.recv_any(tag=tag)
            if (message.dtype, message.numel()) != (tensor.dtype, tensor.numel()):
                raise ValueError(
                    f"{work.name} failed: rank {work.source} sent {message.numel()} of "
                    f"{message.dtype}, but the buffer holds {tensor.numel()} of {tensor.dtype}"
                )
            store(tensor, message.view(tensor.shape))

        work.add(receive)
        return self._submit(work, tensors)

    # Making calls

    @contextmanager
    def _collective(
        self, name: str, outputs: Tensors, inputs: Tensors, opts: Any, *, copies: bool = False
    ) -> Iterator[Work]:
        """A call whose arguments are refused still takes its turn, so that the others hear.

        Where Gloo `copies` a result into its output, autograd notices that, and so it does here.
        Scripts count on its overlooking the others, such as DDP's broadcast of its buffers.
        """
        limit = opts.timeout.total_seconds()  # Negative where it is not set.
        work = Work(self.channel, name, _COLLECTIVES, outputs, limit if limit > 0 else None)
        work.overwritten, work.is_blocking = outputs if copies else [], not opts.asyncOp
        try:
            yield work
        except Exception as error:
            work.steps, work.overwritten = [], []
            work.add(_refuse, ValueError(f"its {name} was refused: {error}"))
            self.channel.submit(work)
            raise
        self._submit(work, inputs)

    def _submit(self, work: Work, tensors: Tensors) -> Work:
        if work.copies:
            work.add(store_copies, work)
        if tensors and tensors[0].is_cuda:
            order_after_caller(work, tensors[0].device)
        if torch.autograd._profiler_enabled():
            work.record(f"{NAME}:{work.name.split()[0]}")
        self.channel.submit(work)
        return work

    def _repeat(self, tensors: Tensors, opts: Any, name: str, *options: object) -> Work | None:
        """Make a blocking call in the caller's own thread, if `World.run_here` can."""
        if opts.asyncOp or len(tensors) > 1 or opts.timeout > _NONE:
            return None
        if torch.autograd._profiler_enabled():
            return None
        if (array := borrow(tensors[0]) if tensors else None) is None and tensors:
            return None
        return self.channel.world.run_here(self.channel, tensors, array, name, *options)


def _joined(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


async def _refuse(comm: Communicator, error: Exception) -> None:
    async with comm.open_call(0):
        raise error
