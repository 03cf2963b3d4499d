"""Where the program's calls into PyTorch are intercepted, for as long as its run lasts."""

import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import MethodType, ModuleType
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..training import TrainingError


class Listener(Protocol):
    def on_gradient(self, name: str) -> None:
        """Autograd has made that parameter's, perhaps in a thread of its own."""

    def around_backward(self, run: Callable[[], None], roots: Any) -> None: ...

    def on_scheduler_step(self, scheduler: Any) -> None: ...

    def around_step(self, step: Callable[[], Any]) -> Any: ...


class Interception:
    def __init__(self, listener: Listener, params: Mapping[str, Any]) -> None:
        self._listener = listener
        self._params = params
        self._unhooked = dict(params)
        self._handles: list[Any] = []
        self._thread = threading.current_thread()
        self._stack = ExitStack()
        self._is_in_backward = self._is_in_step = False

    @contextmanager
    def installed(self, optimizer: Any, scaler: Any) -> Iterator[None]:
        with self._stack:
            self._hook_gradients()
            self._wrap(torch.autograd, "backward", self._backward)
            self._wrap(torch.amp.GradScaler, "scale", functools.partial(self._scale, scaler))
            self._wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._scheduler_step)
            self._wrap(optimizer, "step", self._step)
            self._stack.enter_context(register_optimizer_step_pre_hook(self._before_any_step))
            yield

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """``wrapper`` is given the original, and then the arguments."""
        original, had_own = getattr(owner, name), name in vars(owner)
        is_method = not isinstance(owner, ModuleType | type)

        @functools.wraps(original)
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def replacement(*args: Any, **named: Any) -> Any:
            return wrapper(original, *args[is_method:], **named)

        def restore() -> None:
            setattr(owner, name, original) if had_own else delattr(owner, name)

        # A scheduler wraps its optimizer's step in turn, and needs a method for that.
        setattr(owner, name, MethodType(replacement, owner) if is_method else replacement)
        self._stack.callback(restore)

    def _hook_gradients(self) -> None:
        """A frozen parameter takes no hook, but may be thawed at any time."""
        for name in [name for name, param in self._unhooked.items() if param.requires_grad]:
            hook = functools.partial(self._on_gradient, name)
            handle = self._unhooked.pop(name).register_post_accumulate_grad_hook(hook)
            self._stack.callback(handle.remove)
            self._handles.append(handle)
        for handle in self._handles:  # Ours takes the gradient, so the program's own come first.
            if len(hooks := handle.hooks_dict_ref()) > 1:
                hooks[handle.id] = hooks.pop(handle.id)

    def _on_gradient(self, name: str, param: Any) -> None:
        if param.grad is not None:
            self._listener.on_gradient(name)

    def _backward(self, original: Any, tensors: Any, *args: Any, **named: Any) -> None:
        """Hooks alone could not tell the end of a pass from that of a reentrant checkpoint's. Nor
        would they show its loss."""
        run = functools.partial(original, tensors, *args, **named)
        if self._is_in_backward or threading.current_thread() is not self._thread:
            run()
            return
        self._hook_gradients()
        self._is_in_backward = True
        try:
            self._listener.around_backward(run, tensors)
        finally:
            self._is_in_backward = False

    def _step(self, original: Any, closure: Any = None, **named: Any) -> Any:
        if closure is not None:
            raise TrainingError(
                "optimizer.step(closure) may make several backward passes for one batch, which the "
                "ranks cannot share. Call backward, and then step without a closure."
            )
        self._is_in_step = True
        try:
            return self._listener.around_step(functools.partial(original, **named))
        finally:
            self._is_in_step = False

    def _before_any_step(self, optimizer: Any, *_: object) -> None:
        if self._is_in_step:
            return
        ours = set(map(id, self._params.values()))
        if any(id(each) in ours for group in optimizer.param_groups for each in group["params"]):
            raise TrainingError(
                f"this {type(optimizer).__name__} would step the model by itself, and its state "
                "would not be saved. Use the one optimizer that run.prepare was given."
            )

    def _scheduler_step(self, original: Any, scheduler: Any, *args: Any, **named: Any) -> Any:
        self._listener.on_scheduler_step(scheduler)
        return original(scheduler, *args, **named)

    def _scale(self, prepared: Any, original: Any, scaler: Any, outputs: Any) -> Any:
        is_ours = threading.current_thread() is self._thread
        if is_ours and scaler is not prepared and scaler.is_enabled():
            raise TrainingError(
                "pass this GradScaler to run.prepare too. Otherwise the ranks would scale their "
                "gradients differently after a death or a join."
            )
        return original(scaler, outputs)
