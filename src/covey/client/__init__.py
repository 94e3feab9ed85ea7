"""What a Python program uses to submit work."""
