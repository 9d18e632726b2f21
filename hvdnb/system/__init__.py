"""Linux and the Python environment: processes, files, logs and versions."""
