"""The slot that a decoding step overwrites."""
