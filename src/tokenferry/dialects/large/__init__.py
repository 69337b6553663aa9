"""Large JSON, counted, read and written a step at a time.

One call into msgspec holds the interpreter's lock from start to end, so a thread alone does not
keep it from stalling every stream. Here no call sees much more than `census.STEP` bytes.
"""
