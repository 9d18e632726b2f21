"""The live widget of a training cell, and the summary that stays in the saved notebook."""
