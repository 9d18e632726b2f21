"""Fetches, patches, builds, installs and proves Horovod."""
