"""The run directory: its layout, its journals, and what can be read from them. Any process may use this package."""
