"""Random eviction: counter-based draws, and the lifetimes that they give."""
