"""A pytest plugin that runs the tests against an extension built for another processor.

Only the extension is emulated, in extension_server.py. The tests, PyTorch and the reference run on
the host, where `fastsb._C` is replaced by a proxy. Each call of the proxy copies the tensors that
the call can reach to the server and back. The run fails if an entry point was never called.
"""

import ctypes
import functools
import io
import itertools
import pickle
import shlex
import subprocess
import sys
import threading
import types
import weakref
from pathlib import Path

import pytest
import torch

SERVER = Path(__file__).with_name("extension_server.py")


class Pointer(int):
    """An address from `Tensor.data_ptr` that remembers the storage into which it points."""


def data_ptr_with_storage(tensor, data_ptr=torch.Tensor.data_ptr):
    address = data_ptr(tensor)
    if not address:
        return 0
    pointer = Pointer(address)
    pointer.storage = tensor.untyped_storage()
    return pointer


class RemoteArray:
    """The server's copy of a storage, which keeps its address for as long as this object lives."""

    def __init__(self, server, storage):
        self.key, self.storage = server.new_key(self), storage
        self.host_bytes = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())


class RemoteObject:
    """The extension's module, or an instance of one of its classes.

    An instance may keep the addresses that it was given. So the arrays of its construction, and of
    the latest call of each method, travel with every later call.
    """

    def __init__(self, server, class_name=None):
        self._server, self._class_name = server, class_name
        self._key = server.new_key(self) if class_name else "module"
        self._arrays_by_method = {}

    def __getattr__(self, name):
        members = self._server.members[self._class_name]
        if name not in members:
            raise AttributeError(name)
        call = functools.partial(self._server.call, self, name)
        return call if members[name] else call()


class ArgumentWriter(pickle.Pickler):
    """Pickles a call, with references for its addresses and objects, and collects its arrays."""

    def __init__(self, file, server):
        super().__init__(file)
        self.server, self.arrays = server, set()

    def persistent_id(self, value):
        if isinstance(value, Pointer):
            array = self.server.array_for(value.storage)
            self.arrays.add(array)
            return array.key, value - value.storage.data_ptr()
        if isinstance(value, RemoteObject):
            self.arrays.update(*value._arrays_by_method.values())
            return value._key, None
        if isinstance(value, types.FunctionType):
            # A callback finds functions in the host's libraries, which the server could not run.
            return "find_nothing", None
        return None

    def reducer_override(self, value):
        """Send a named tuple as a plain one, because the server cannot import its class."""
        return (tuple, ([*value],)) if isinstance(value, tuple) else NotImplemented


class Server:
    """The emulated process, with the record of which entry points it has run."""

    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        module_members, class_members = pickle.load(self.process.stdout)
        self.members = {None: module_members, **class_members}
        self.never_called = {
            (class_name, name)
            for class_name, members in self.members.items()
            for name, is_callable in members.items()
            if is_callable
        }
        self._keys, self._released_keys = itertools.count(), []
        self._arrays = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def new_key(self, owner):
        """Return a key for an object in the server, which drops it after `owner` has gone."""
        key = next(self._keys)
        weakref.finalize(owner, self._released_keys.append, key)
        return key

    def array_for(self, storage):
        extent = storage.data_ptr(), storage.nbytes()
        return self._arrays.setdefault(extent, RemoteArray(self, storage))

    def call(self, owner, name, /, *args, **kwargs):
        constructs = owner._class_name is None and name in self.members
        instance = RemoteObject(self, name) if constructs else None
        with self._lock:
            request = io.BytesIO()
            writer = ArgumentWriter(request, self)
            writer.dump((args, kwargs))
            arrays_in_arguments = {*writer.arrays}
            writer.clear_memo()
            writer.dump((owner, name, instance._key if constructs else None))
            try:
                result = self._exchange(request.getvalue(), [*writer.arrays])
            except (BrokenPipeError, EOFError):
                self.process.wait()
                raise RuntimeError(f"the emulated process crashed before {name} returned") from None
        if isinstance(result, Exception):
            raise result
        self.never_called.discard((owner._class_name, name))
        if constructs or owner._class_name:
            (instance or owner)._arrays_by_method[name] = arrays_in_arguments
        return instance or result

    def _exchange(self, request, arrays):
        requests, replies = self.process.stdin, self.process.stdout
        released_keys = [self._released_keys.pop() for _ in range(len(self._released_keys))]
        pickle.dump((released_keys, {a.key: len(a.host_bytes) for a in arrays}), requests)
        requests.writelines(array.host_bytes for array in arrays)
        requests.write(request)
        requests.flush()
        result = pickle.load(replies)
        for array in arrays:
            replies.readinto(array.host_bytes)
        return result

    def pytest_runtest_teardown(self, item):
        if self.process.returncode is not None:
            item.session.shouldfail = "the emulated process has crashed"

    @pytest.hookimpl(trylast=True)  # Fixtures call the extension while they are torn down.
    def pytest_sessionfinish(self, session):
        """Fail a run that left out an entry point, unless `-k` chose only some of the tests."""
        self.process.communicate()
        if self.never_called and session.exitstatus == 0 and not session.config.option.keyword:
            names = sorted(".".join(filter(None, entry)) for entry in self.never_called)
            pytest.exit(f"no test called these entry points: {', '.join(names)}", returncode=1)


def pytest_addoption(parser):
    parser.addoption("--emulated-python", help="the command that starts the emulated Python")
    parser.addoption("--emulated-extension", help="the folder that holds the cross-compiled _C")


def pytest_load_initial_conftests(early_config):
    """Replace the extension before the first conftest imports fastsb."""
    assert "fastsb" not in sys.modules, "fastsb has loaded the host's extension already"
    options = early_config.known_args_namespace
    python = shlex.split(options.emulated_python)
    server = Server([*python, "-I", SERVER, options.emulated_extension])
    early_config.pluginmanager.register(server)
    sys.modules["fastsb._C"] = RemoteObject(server)
    torch.Tensor.data_ptr = data_ptr_with_storage
