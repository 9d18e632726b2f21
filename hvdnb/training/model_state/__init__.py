"""What a model holds beside its code, and how the ranks' copies of that are kept equal."""
