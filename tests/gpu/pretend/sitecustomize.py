"""On PYTHONPATH, this makes a worker's TensorFlow list the GPUs of its mask, and compute on the CPU.

STAND_IN_CORE replaces the library behind Horovod's init, and STAND_IN_FAULT sets one of its faults.
"""

import ctypes
import os
import sys


def list_gpus(config):
    names = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    cards = [config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(len(names))]
    visible, real = list(cards), config.list_physical_devices

    def choose(card, _):
        visible[:] = [card]

    config.list_physical_devices = lambda kind=None: real(kind) + (cards if kind != "CPU" else [])
    config.get_visible_devices = lambda _=None: visible
    config.set_visible_devices = choose
    config.experimental.set_memory_growth = lambda *_: None


def replace_core(path):
    from horovod.common import util

    library, load = ctypes.CDLL(path, os.RTLD_LAZY), ctypes.CDLL
    util.get_extension_full_path = lambda *_: path
    ctypes.CDLL = lambda name, *a, **k: library if name == path else load(name, *a, **k)
    if fault := os.environ.get("STAND_IN_FAULT"):
        name, _, value = fault.partition("=")
        ctypes.c_int.in_dll(library, name).value = int(value)


def pin_gpu(config, *arguments):
    list_gpus(config)
    if path := os.environ.get("STAND_IN_CORE"):
        replace_core(path)
        from hvdnb.backends.horovod_tf import gpu_check

        gpu_check._SECONDS = 10
    return real_pin_gpu(config, *arguments)


if "hvdnb.worker" in sys.orig_argv:
    from hvdnb.backends.horovod_tf import tensorflow_setup

    real_pin_gpu, tensorflow_setup.pin_gpu = tensorflow_setup.pin_gpu, pin_gpu
