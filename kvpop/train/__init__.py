"""Training scorers with Lightning."""
