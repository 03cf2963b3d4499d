"""The `ProcessGroup`: each of PyTorch's calls in terms of ours.

The methods' names and arguments are PyTorch's. Each returns at once, with a `Work`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from .errors import for_pytorch
from .meeting import meet
from .overloads import overloaded
from .streams import order_after_caller
from .tensors import (
    check_multiple,
    flat,
    flat_output,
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


class NexusGroup(dist.ProcessGroup):  # type: ignore[misc]
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        rank, size = options.group_rank, options.group_size
        super().__init__(rank, size)  # The form that takes a store refuses subclasses.
        self.global_ranks: list[int] = options.global_ranks_in_group  # Empty in the default group.
        self.timeout: float = options.timeout.total_seconds()
        self._store: dist.Store = options.store
        self._name: str = options.group_id
        self._description = ""
        try:
            self.world = meet(options.store, rank, size, self.timeout)
        except NexusError as error:
            raise for_pytorch(error, self.global_ranks) from error.__cause__

    def shutdown(self) -> None:
        """Only the default group waits, so ranks may destroy their other groups in any order."""
        if self.global_ranks:
            self.world.close(current_failure())
        else:
            close_all(current_failure())

    def set_timeout(self, timeout: object) -> None:
        """PyTorch's own would do nothing, in silence."""
        raise NotImplementedError(f"a {NAME!r} group keeps the timeout with which it was made")

    def abort(self) -> None:
        self.world.close(RuntimeError("the process group was aborted"))
        self.world.join()

    # PyTorch keeps these in a group's C++ backends, of which a group in Python has none.

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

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

    # Reductions

    @overloaded(1, "op", listed=True)
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        with self._collective("all_reduce", tensors, tensors, opts) as work:
            tensor = only(tensors)
            op, factor = operator_for(opts)
            if tensor.is_sparse:
                if op != "sum" or factor is not None:
                    raise ValueError("sparse tensors can only be summed")
                work.add(sum_sparse, tensor)
            elif factor is None:
                work.add(all_reduce, tensor, op)
            else:
                work.add(all_reduce, scaled(tensor, factor), op, out=tensor)
        return work

    @overloaded(1, "op")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        with self._collective("all_reduce_coalesced", tensors, tensors, opts) as work:
            op, factor = operator_for(opts)
            for tensor in tensors if factor is not None else ():
                store(tensor, scaled(tensor, factor))
            work.add(all_reduce_many, tensors, op)
        return work

    @overloaded(1, "root", "op", listed=True)
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        with self._collective("reduce", tensors, tensors, opts) as work:
            tensor = only(tensors)
            op, factor = operator_for(opts)
            work.add(reduce, scaled(tensor, factor), op, opts.rootRank, out=tensor)
        return work

    @overloaded(2, "op", listed=True)
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._collective("reduce_scatter", outputs, outputs, opts) as work:
            op, factor = operator_for(opts)
            parts = [flat(scaled(part, factor)) for part in only(inputs)]
            if len(parts) != self.size():
                raise ValueError(f"expected a tensor for each of {self.size()} ranks: {len(parts)}")
            out = flat_output(only(outputs), work)
            if len({len(part) for part in parts}) == 1:
                work.add(reduce_scatter, torch.cat(parts), op, out=out)
            else:
                for root, part in enumerate(parts):
                    work.add(reduce, part, op, root, out=out)
        return work

    @overloaded(2, "op")
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts=opts)

    @overloaded(2, "op")
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        with self._collective("reduce_scatter_tensor", outputs, inputs, opts) as work:
            op, factor = operator_for(opts)
            for part, whole in zip(outputs, inputs, strict=True):
                check_multiple(whole, part, self.size())
                source = flat(scaled(whole, factor))
                work.add(reduce_scatter, source, op, out=flat_output(part, work))
        return work

    # Collectives that only move data

    @overloaded(0)
    def barrier(self, opts: Any) -> Work:
        with self._collective("barrier", [], [], opts) as work:
            work.add(barrier)
        return work

    @overloaded(1, "root", listed=True)
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        with self._collective("broadcast", tensors, tensors, opts) as work:
            work.add(broadcast, only(tensors), opts.rootRank)
        return work

    @overloaded(2, listed=True)
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_gather", _joined(outputs), inputs, opts) as work:
            out = [flat_output(each, work) for each in only(outputs)]
            work.add(all_gather, flat(only(inputs)), out=out)
        return work

    @overloaded(2)
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_gather_coalesced", _joined(outputs), inputs, opts) as work:
            for tensor, *by_rank in zip(inputs, *outputs, strict=True):
                out = [flat_output(each, work) for each in by_rank]
                work.add(all_gather, flat(tensor), out=out)
        return work

    @overloaded(2)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts=opts)

    @overloaded(2)
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_gather_into_tensor", outputs, inputs, opts) as work:
            for whole, part in zip(outputs, inputs, strict=True):
                check_multiple(whole, part, self.size())
                rows = flat_output(whole, work).view(self.size(), part.numel())
                work.add(all_gather, flat(part), out=rows)
        return work

    @overloaded(2, "root", listed=True)
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._collective("gather", by_rank := _joined(outputs), inputs, opts) as work:
            out = [flat_output(each, work) for each in by_rank]
            work.add(gather, flat(only(inputs)), opts.rootRank, out=out)
        return work

    @overloaded(2, "root", listed=True)
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._collective("scatter", outputs, outputs, opts) as work:
            parts = list(map(flat, _joined(inputs)))
            work.add(scatter, parts, opts.rootRank, out=flat_output(only(outputs), work))
        return work

    @overloaded(2)
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        with self._collective("all_to_all", outputs, inputs, opts) as work:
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
    alltoall_base = all_to_all_single

    # Messages

    def send(self, tensors: Tensors, dest: int, tag: int) -> Work:
        work = Work(
            self, f"send to rank {dest} with tag {tag}", WorkQueue("send", dest, tag), tensors
        )
        message = flat(only(tensors))
        work.add(lambda comm: comm.send(message, dest, tag=tag))
        return self._submit(work, tensors)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        name = f"recv from rank {source} with tag {tag}"
        work = Work(self, name, WorkQueue("recv", source, tag), tensors)
        buffer = flat_output(only(tensors), work)
        work.add(lambda comm: comm.recv_into(buffer, source, tag=tag))
        return self._submit(work, tensors)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        work = Work(
            self, f"recv from any rank with tag {tag}", WorkQueue("recv", None, tag), tensors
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
        self, name: str, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Iterator[Work]:
        """A call whose arguments are refused still takes its turn, so that the others hear."""
        limit = opts.timeout.total_seconds()  # Negative where it is not set.
        work = Work(self, name, _COLLECTIVES, outputs, limit if limit > 0 else None)
        try:
            yield work
        except Exception as error:
            work.steps.clear()
            work.add(_refuse, ValueError(f"its {name} was refused: {error}"))
            self.world.submit(work)
            raise
        self._submit(work, inputs)

    def _submit(self, work: Work, tensors: Tensors) -> Work:
        if work.copies:
            work.add(store_copies, work)
        if tensors and tensors[0].is_cuda:
            order_after_caller(work, tensors[0].device)
        self.world.submit(work)
        return work


def _joined(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


async def _refuse(comm: Communicator, error: Exception) -> None:
    async with comm.open_call(0):
        raise error
