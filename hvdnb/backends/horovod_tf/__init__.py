"""The back end for TensorFlow and Keras, with Horovod for their collectives."""
