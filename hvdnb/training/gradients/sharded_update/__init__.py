"""`hvdnb.fit(..., shard_optimizer=True)`: each rank holds and updates a part of the state."""

from hvdnb.training.gradients.sharded_update.shards import Shards, check_can_shard

__all__ = ["Shards", "check_can_shard"]
