"""The process that starts a cluster, watches it and ends it, and the plan that it follows."""
