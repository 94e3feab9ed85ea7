"""The run directory: journals, large values, and what can be read from them."""
