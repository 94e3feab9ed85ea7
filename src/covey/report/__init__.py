"""What a run's journals tell a person: listings, explanations, and the HTML report."""
