"""What users ask for: the start options, hosts and profiles, and their parsers."""
