"""What hvdnb patches in other libraries, and which of their private names it uses."""
