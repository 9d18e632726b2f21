"""What users pass as data: whose rows they are, and how they reach the ranks."""
