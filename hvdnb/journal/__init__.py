"""The past `%%hvd` cells of each working folder, on disk. Reading needs no kernel or cluster."""
