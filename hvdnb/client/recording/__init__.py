"""Writes cells to the journal: from their kernel, and on a kept cluster also after it has gone."""
