"""One distributed step of a model: how it is traced and called, and what layers see in it."""
