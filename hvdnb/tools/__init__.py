"""The tools beside training: the doctor, the benchmark, the TFRecord converter, the lessons."""
