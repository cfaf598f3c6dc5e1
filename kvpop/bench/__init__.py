"""Speed and memory, as ratios between rivals that are measured in the same run."""
