"""Settings of the C allocator, which hold for the whole process."""

import ctypes
import functools
import platform


@functools.cache
def keep_freed_memory() -> None:
    """glibc returns freed arrays to the kernel, and faulting them in again can take up to half of a job's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_threshold, 32 * 2**20)
        mallopt(trim_threshold, 512 * 2**20)
