"""Turns a run's journals into what a person reads: listings, explanations and the HTML report."""
