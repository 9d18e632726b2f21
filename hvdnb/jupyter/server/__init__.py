"""The Jupyter server extension behind the sidebar. Importing this package loads nothing."""
