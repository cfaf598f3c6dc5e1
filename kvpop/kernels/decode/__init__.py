"""One query per row against a fixed-size cache."""
