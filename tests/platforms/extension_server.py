"""Runs calls of the extension for emulation.py, in a Python that has only the standard library.

The argument is the folder that holds the extension. Requests arrive on standard input, and replies
leave on standard output.
"""

import ctypes
import importlib
import mmap
import pickle
import sys

mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded_array(size):
    """Return `size` bytes that end at a protected page, so that a kernel which overruns crashes."""
    guard_offset = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = mmap.mmap(-1, guard_offset + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    array = (ctypes.c_char * size).from_buffer(pages, guard_offset - size)
    assert mprotect(ctypes.addressof(array) + size, mmap.PAGESIZE, 0) == 0
    return array


def describe(namespace):
    """Map each public name of a module or class to whether it can be called."""
    return {name: callable(value) for name, value in vars(namespace).items() if name[0] != "_"}


def serve(extension, requests, replies):
    # The client chooses the keys of the arrays and of the instances of the extension's classes.
    objects = {"module": extension, "find_nothing": lambda name: 0}

    class ArgumentReader(pickle.Unpickler):
        def persistent_load(self, reference):
            key, offset = reference
            return objects[key] if offset is None else ctypes.addressof(objects[key]) + offset

    classes = {name: value for name, value in vars(extension).items() if isinstance(value, type)}
    pickle.dump((describe(extension), {k: describe(v) for k, v in classes.items()}), replies)
    replies.flush()
    while requests.peek(1):
        released_keys, array_sizes = pickle.load(requests)
        for key in released_keys:
            objects.pop(key, None)
        for key, size in array_sizes.items():
            if key not in objects:
                objects[key] = guarded_array(size)
            requests.readinto(objects[key])
        args, kwargs = ArgumentReader(requests).load()
        owner, name, instance_key = ArgumentReader(requests).load()
        try:
            result = getattr(owner, name)
            if callable(result):
                result = result(*args, **kwargs)
            if instance_key is not None:
                objects[instance_key], result = result, None
        except Exception as error:
            result = error
        pickle.dump(result, replies)
        for key in array_sizes:
            replies.write(objects[key])
        replies.flush()


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    serve(importlib.import_module("_C"), sys.stdin.buffer, sys.stdout.buffer)
