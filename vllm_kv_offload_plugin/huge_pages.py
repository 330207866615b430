"""Gives a file in memory huge pages. Linux by default gives them only to private memory.

A disk moves about twice as much a second to and from them.
"""

import ctypes
import mmap

_HUGE_BYTES = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p


def claim_huge_pages(fd: int, start: int, stop: int) -> None:
    """For the whole ones in these unused bytes. Before Linux 6.1 it has no effect."""
    start += -start % _HUGE_BYTES
    size = stop - stop % _HUGE_BYTES - start
    if size <= 0:
        return
    # Python can't choose where a file is mapped, and the place must be aligned.
    with mmap.mmap(-1, size + _HUGE_BYTES, flags=mmap.MAP_PRIVATE) as window:
        address = ctypes.addressof(ctypes.c_char.from_buffer(window))
        skipped = -address % _HUGE_BYTES
        place = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size)
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(*place, access, flags, fd, ctypes.c_long(start)) == address + skipped:
            # Each needs one small page to grow from.
            window[skipped : skipped + size : _HUGE_BYTES] = bytes(size // _HUGE_BYTES)
            _libc.madvise(*place, _MADV_COLLAPSE)
