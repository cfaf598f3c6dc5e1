"""All that kvpop knows of what earlier releases stored, in one file for each format.

A function here takes an old record, as plain data or tensors, and returns today's; or it repeats a formula by which
an earlier release named something. Those formulas are frozen: they must not call code that may change.
"""
