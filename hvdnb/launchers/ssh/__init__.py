"""Workers on this host, and on others that ssh reaches."""
