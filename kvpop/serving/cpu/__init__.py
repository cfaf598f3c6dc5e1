"""Makes vLLM's official release run on an x86 CPU, for trials and tests. Its own files stay as they are."""
