"""Image folders to TFRecord shards. TensorFlow is loaded only in the writing processes."""
