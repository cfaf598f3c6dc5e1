"""The attention that each token receives from later queries."""
