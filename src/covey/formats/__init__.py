"""The readers that turn task files, workflows and command lines into submissions, or into an abstract workflow."""
