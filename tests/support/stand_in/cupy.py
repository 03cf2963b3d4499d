"""As much of CuPy as the product and the tests use, on the stand-in GPU. All work is queued."""

import itertools
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import stand_in_gpu as gpu
from stand_in_gpu import require

_handles = itertools.count(100)
_events = weakref.WeakValueDictionary()


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else device

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def use(self):
        _current.device = self.id
        gpu.contexts.add(self.id)  # As cudaSetDevice does since CUDA 12.

    def __enter__(self):
        self._before = Device()
        self.use()

    def __exit__(self, *error):
        self._before.use()


class Event:
    def __init__(self, disable_timing=False):
        self.ptr, self.passed = next(_handles), None
        _events[self.ptr] = self


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else next(_handles)
        self._device = _current.device
        if not null:
            gpu.contexts.add(self._device)

    @property
    def queue(self):
        return gpu.queue_for(self._device, self.ptr)

    def use(self):
        require(self._device == _current.device, "a stream is used on another device")
        _current.streams[_current.device] = self

    def __enter__(self):
        self._before = get_current_stream()
        self.use()
        return self

    def __exit__(self, *error):
        self._before.use()

    def record(self, event):
        event.passed = self.queue.mark()
        return event

    def wait_event(self, event):
        self.queue.put(event.passed.wait, late=False)

    def synchronize(self):
        self.queue.mark().wait()


def get_current_stream():
    return _current.streams.get(_current.device) or Stream(null=True)


def _launch(work, *arrays):
    for array in arrays:
        require(type(array) is ndarray, "a kernel is given host memory")
        require(array.device.id == _current.device, "a kernel is given another device's memory")
    get_current_stream().queue.put(work)


class _Pointer:
    def __init__(self, array):
        self.ptr = array._values.ctypes.data

    def copy_from_host_async(self, address, size, stream):
        self._copy(address, size, stream, upwards=True)

    def copy_to_host_async(self, address, size, stream):
        self._copy(address, size, stream, upwards=False)

    def _copy(self, address, size, stream, upwards):
        _, there = gpu.find(self.ptr, size)
        block, here = gpu.find(address, size, pinned=True)
        pinned = weakref.ref(block)
        gpu.counts["bytes through the host"] += size

        def run():
            require(pinned() is not None, "pinned memory is released under a queued copy")
            np.copyto(*((there, here) if upwards else (here, there)))

        stream.queue.put(run)


class ndarray:
    def __init__(self, block, values):
        require(values.ctypes.data % values.itemsize == 0, "an address is misaligned")
        self._block, self._values = block, values
        self.device = Device(block.device)
        self.shape, self.dtype, self.strides = values.shape, values.dtype, values.strides
        self.size, self.ndim, self.nbytes = values.size, values.ndim, values.nbytes

    @property
    def data(self):
        return _Pointer(self)

    @property
    def T(self):
        return ndarray(self._block, self._values.T)

    @property
    def base(self):
        return (
            None if self.nbytes == len(self._block.data) else ndarray(self._block, self._block.data)
        )

    def copy(self):
        copyto(result := empty(self.shape, self.dtype), self)
        return result

    def __setitem__(self, index, source):
        copyto(self[index], source)

    def __len__(self):
        return len(self._values)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return ndarray(self._block, self._values[index if ... in index else (*index, ...)])

    def reshape(self, shape):
        return ndarray(self._block, self._values.reshape(shape, copy=False))

    def view(self, dtype):
        return ndarray(self._block, self._values.view(dtype))

    def get(self):
        with self.device:
            get_current_stream().synchronize()
        return self._values.copy()

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack_device__(self):
        return 2, self.device.id

    def __dlpack__(self, *, stream):
        event = get_current_stream().record(Event())
        gpu.queue_for(self.device.id, stream).put(event.passed.wait, late=False)
        return self

    @property
    def __cuda_array_interface__(self):
        interface = self._values.__array_interface__
        return interface | {"stream": get_current_stream().ptr or 1}


def empty(shape, dtype):
    dtype = np.dtype(dtype)
    require(dtype.isnative, "a GPU has one byte order")
    gpu.contexts.add(_current.device)
    block = gpu.Block.new(int(np.prod(shape)) * dtype.itemsize, _current.device)
    block.stream = get_current_stream().ptr  # CuPy has a pool of memory for each.
    return ndarray(block, block.data.view(dtype).reshape(shape))


def asarray(source):
    if interface := getattr(source, "__cuda_array_interface__", None):
        require(interface.get("stream") is None, "CuPy would block on the producer's stream")
        block, _ = gpu.find(interface["data"][0], 1)
        values = np.asarray(SimpleNamespace(__array_interface__=interface))
        return ndarray(block, values)
    array = empty(source.shape, source.dtype)
    array._values[...] = source
    return array


def from_dlpack(source):
    return source.__dlpack__(stream=get_current_stream().ptr or 1)


def copyto(target, source, casting="same_kind"):
    require(not np.shares_memory(target._values, source._values), "a copy overlaps itself")
    _launch(lambda: np.copyto(target._values, source._values, casting), target, source)


class ufunc:
    def __init__(self, function):
        self._function = function

    def __call__(self, left, right, out):
        gpu.counts["kernels"] += 1

        def run():
            values = out._values
            self._function(left._values, right._values, out=values)
            if values.dtype == np.float32:  # CuPy flushes subnormals, and a GPU has its own NaN.
                values[abs(values) < np.finfo(np.float32).smallest_normal] *= 0
                values.view(np.uint32)[np.isnan(values)] = 0x7FFFFFFF

        _launch(run, left, right, out)


def __getattr__(name):
    if isinstance(function := getattr(np, name, None), np.ufunc):
        return ufunc(function)
    raise AttributeError(name)


def keep_busy(seconds):
    """Not CuPy's: a long kernel."""
    _launch(lambda: time.sleep(seconds))


class _Pinned(np.ndarray):
    pass


def _alloc_pinned_memory(size):
    block = gpu.Block.new(size, None, pinned=True)
    memory = block.data.view(_Pinned)
    memory.block = block
    return memory.data


def _event_record(event, handle):
    _events[event].passed = gpu.queue_for(_current.device, handle).mark()


def _event_query(event):
    gpu.contexts.add(_current.device)
    return 0 if _events[event].passed.is_set() else 600


cuda = SimpleNamespace(
    Device=Device,
    Event=Event,
    Stream=Stream,
    get_current_stream=get_current_stream,
    alloc_pinned_memory=_alloc_pinned_memory,
    runtime=SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        getDeviceCount=lambda: gpu.DEVICES,
        eventRecord=_event_record,
        eventQuery=_event_query,
        getDevice=lambda: _current.device,
    ),
)
