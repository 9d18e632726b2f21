"""What differs for the workers of a batch job, which nobody watches."""

import os

BATCH_VARIABLE = "HVDNB_BATCH"
# After a request to stop: how long a fit may take to end its step or validation, and to save.
SAVE_SECONDS = 90.0


def is_batch_job() -> bool:
    return BATCH_VARIABLE in os.environ
