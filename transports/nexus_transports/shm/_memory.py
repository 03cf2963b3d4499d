"""Memory that processes share by passing a descriptor. It calls libc where Python falls short."""

import ctypes
import mmap
import os
import platform
from contextlib import suppress

import numpy as np

_MFD_CLOEXEC = 1
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x40 if platform.machine() == "ppc64le" else 0x4000
_MREMAP_MAYMOVE, _MREMAP_FIXED = 1, 2
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def create_memory(size: int) -> int:
    """Return the descriptor of a new file that lives in memory and has no name.

    A Python that was built for an old libc, as conda-forge's is, has no `os.memfd_create`. Before
    glibc 2.27 libc lacks the function too, though the kernel has the call.
    """
    if hasattr(_libc, "memfd_create"):
        descriptor = _checked(_libc.memfd_create(b"nexus-trio", _MFD_CLOEXEC))
    else:
        call = _SYS_MEMFD_CREATE.get(platform.machine(), -1)  # With -1 it fails as not implemented.
        descriptor = _checked(_libc.syscall(call, b"nexus-trio", _MFD_CLOEXEC))
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def map_memory(descriptor: int, *, writable: bool, offset: int = 0) -> mmap.mmap:
    """Map a file from `offset` to its end. It stays mapped after its descriptor is closed.

    Given a descriptor, `mmap.mmap` would keep a copy of it open. So it only reserves the addresses
    here, and libc puts the file in their place. Closing the `mmap` unmaps whatever is there.
    """
    size = os.fstat(descriptor).st_size - offset
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE, protection)
    flags = mmap.MAP_SHARED | _MAP_FIXED
    _checked(_libc.mmap(_address_of(memory), size, protection, flags, descriptor, offset))
    memory.madvise(mmap.MADV_DONTDUMP)  # A core dump would fill every hole of a sparse file.
    return memory


class Snapshot:
    """A private copy of a mapping of a file from `offset` on. The file's holes take no memory.

    Only the `parts` are copied, which have their stop by their start, and the rest is zeros.
    """

    def __init__(
        self, memory: mmap.mmap, descriptor: int, offset: int, parts: dict[int, int]
    ) -> None:
        self._original, self._size = _address_of(memory), len(memory)
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._copy = _checked(_libc.mmap(None, self._size, protection, flags, -1, 0))
        for at, end in parts.items():
            with suppress(OSError):  # There is no more data.
                while (at := os.lseek(descriptor, offset + at, os.SEEK_DATA) - offset) < end:
                    stop = min(os.lseek(descriptor, offset + at, os.SEEK_HOLE) - offset, end)
                    ctypes.memmove(self._copy + at, self._original + at, stop - at)
                    at = stop

    def replace_original(self) -> None:
        flags = _MREMAP_MAYMOVE | _MREMAP_FIXED
        _checked(_libc.mremap(self._copy, self._size, self._size, flags, self._original))

    def discard(self) -> None:
        _libc.munmap(self._copy, self._size)


def _address_of(memory: mmap.mmap) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
