"""On the workers: the library from `core_build`, as Python functions."""

import ctypes
import os

KINDS = ("sum", "max", "gather")


class Core:
    def __init__(self, path, device=0):
        self.library, self.device = ctypes.CDLL(str(path), os.RTLD_LAZY), device
        self.library.result.restype = ctypes.c_char_p

    def start(self):
        self.library.horovod_hvdnb_keep_communicators()
        self.library.horovod_init(None, 0, None, None, 0)

    def stop(self):
        self.library.horovod_shutdown()

    def queue(self, name, value, kind="sum", is_out_of_memory=False):
        arguments = KINDS.index(kind), ctypes.c_float(value), is_out_of_memory
        return self.library.queue(name.encode(), self.device, *arguments)

    def result(self, handle):
        value = ctypes.c_float()
        if error := self.library.result(handle, ctypes.byref(value)):
            raise RuntimeError(error.decode())
        return value.value

    def outcome(self, handle):
        try:
            return self.result(handle)
        except RuntimeError as error:
            return str(error)

    def run(self, value, **options):
        return self.result(self.queue("one", value, **options))

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value
