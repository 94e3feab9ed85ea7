"""Files and flags that users write, read into tasks."""
