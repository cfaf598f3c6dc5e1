"""What each command does, as functions that return their results."""
