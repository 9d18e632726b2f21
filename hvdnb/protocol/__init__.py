"""What hvdnb's processes say to each other, in messages and in files."""
