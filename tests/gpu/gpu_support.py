import os
from pathlib import Path

import hvdnb

# Read at import, since the tests hide all GPUs once they run.
REAL_MASK = os.environ.get("CUDA_VISIBLE_DEVICES")


def pretending(mask="0,1", env=(), **options):
    """Workers that take themselves to have GPUs."""
    path = Path(__file__).with_name("pretend")
    variables = {"CUDA_VISIBLE_DEVICES": mask, "PYTHONPATH": path, **dict(env)}
    return hvdnb.Cluster(env=variables, restart_after="10s", **options)
