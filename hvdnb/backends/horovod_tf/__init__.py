"""The back end for TensorFlow and Keras, with Horovod for their collectives."""

from hvdnb.backends.horovod_tf import tensorflow_setup
from hvdnb.worker.backend import Backend, RankSetup


def load(setup: RankSetup) -> Backend:
    notes = tensorflow_setup.load_tensorflow(setup.spec, setup.placement, setup.gpu_mask)
    # Only now, since TensorFlow reads its settings as it is imported.
    from hvdnb.backends.horovod_tf.backend import HorovodBackend

    backend = HorovodBackend(setup)
    backend.notes[:0] = notes
    return backend
