"""Operators, and the views and copies that make PyTorch's layouts fit ours."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch.distributed import ReduceOp

from nexus_trio import CollectiveMismatch, Communicator

from .._barrier import vote
from .._values import all_gather_values
from .aliases import bare
from .work import Work

T = TypeVar("T")

OPERATORS = {
    ReduceOp.SUM: "sum",
    ReduceOp.AVG: "mean",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MIN: "min",
    ReduceOp.MAX: "max",
    ReduceOp.BAND: "and",
    ReduceOp.BOR: "or",
    ReduceOp.BXOR: "xor",
}


def only(items: Sequence[T]) -> T:
    """PyTorch's lists date from when a process had a tensor on each of its GPUs."""
    if len(items) != 1:
        raise ValueError(f"expected a list of one item, not of {len(items)}")
    return items[0]


def operator_for(options: Any) -> tuple[str, Any]:
    """Our name of the operator, and the factor to apply first, if there is one."""
    op = options.reduceOp
    if (name := OPERATORS.get(op.op)) is not None:
        return name, None
    if op.op == ReduceOp.PREMUL_SUM:
        return "sum", op.factor
    raise ValueError(f"{op.op} is not an operator")


def scaled(tensor: torch.Tensor, factor: Any) -> torch.Tensor:
    if factor is None:
        return tensor
    if not tensor.is_floating_point():
        raise TypeError(f"PREMUL_SUM needs floating-point tensors, not {tensor.dtype}")
    return tensor.detach().clone().mul_(factor.reshape(()) if torch.is_tensor(factor) else factor)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """An input's elements in one dimension."""
    return bare(tensor).detach().reshape(-1)


def flat_output(tensor: torch.Tensor, work: Work) -> torch.Tensor:
    """As `flat`, for an output. If it has to be a copy, that is stored when the call is over."""
    if tensor.is_contiguous():
        return flat(tensor)
    buffer = tensor.new_empty(tensor.numel())
    work.copies.append((tensor, buffer.view(tensor.shape)))
    return buffer


async def store_copies(comm: Communicator, work: Work) -> None:
    while work.copies:
        store(*work.copies.pop())


def store(target: torch.Tensor, value: torch.Tensor) -> None:
    """Copy outside autograd, whichever mode the caller's thread is in."""
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(value)


def check_multiple(whole: torch.Tensor, part: torch.Tensor, ranks: int) -> None:
    if whole.numel() != ranks * part.numel():
        raise ValueError(
            f"a tensor of shape {tuple(whole.shape)} does not hold one of shape "
            f"{tuple(part.shape)} for each of {ranks} ranks"
        )


def part_lengths(tensor: torch.Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    """How many elements each rank has of `tensor`. Without `rows`, all have as many."""
    total = len(tensor) if tensor.ndim else 0
    cuts = list(rows) or [total // ranks] * ranks
    if not tensor.ndim or len(cuts) != ranks or sum(cuts) != total or min(cuts) < 0:
        how = f"as {cuts}" if rows else "evenly"
        raise ValueError(
            f"the rows of a tensor of shape {tuple(tensor.shape)} cannot be split {how} among "
            f"{ranks} ranks"
        )
    return [count * tensor.shape[1:].numel() for count in cuts]


async def average_integers(
    comm: Communicator, reduce: Any, x: torch.Tensor, *args: Any, out: torch.Tensor
) -> None:
    """``reduce(comm, x, "mean", *args, out=out)``, rounded towards zero as NCCL has it."""
    await vote(comm, "an average of integers", False)  # Or it could pair with another's sum.
    total = torch.empty_like(out, dtype=torch.int64)
    if await reduce(comm, x.long(), "sum", *args, out=total) is not None:
        store(out, total.div(comm.size, rounding_mode="trunc"))


def add_reduction(
    work: Work, reduce: Any, x: torch.Tensor, op: str, *args: Any, out: torch.Tensor
) -> None:
    if is_integer_average(x, op):
        work.add(average_integers, reduce, x, *args, out=out)
    else:
        work.add(reduce, x, op, *args, out=out)


def is_integer_average(x: torch.Tensor, op: str) -> bool:
    return op == "mean" and not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


async def sum_sparse(comm: Communicator, tensor: torch.Tensor) -> None:
    """Every rank adds up all ranks' entries in the same order, and so gets the same bytes."""
    mine = tensor.detach().coalesce()
    kind = f"sparse {mine.dtype}{tuple(mine.shape)} with {mine.sparse_dim()} sparse dimension(s)"
    entries = await all_gather_values(comm, [kind, mine.indices().cpu(), mine.values().cpu()])
    kinds, indices, values = zip(*entries, strict=True)
    if len(set(kinds)) > 1:
        lines = [f"  rank {rank} called all_reduce({each})" for rank, each in enumerate(kinds)]
        raise CollectiveMismatch("\n".join(["the ranks made different calls.", *lines]))
    total = torch.sparse_coo_tensor(
        torch.cat(indices, dim=1), torch.cat(values), mine.shape, check_invariants=True
    )
    store(tensor, total.coalesce().to(tensor.device))
