"""The built-in scorers over a call's flat tokens, in Triton. Their twins are the modules in `kvpop.scorers`."""
