"""What Keras's own methods, callbacks, metrics and files do on many ranks."""
