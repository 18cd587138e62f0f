"""The shifts that are tried on logprobs and on token windows."""

#: How many positions a shift may span, in either direction.
REACH = 8
OFFSETS = tuple(sign * size for size in range(1, REACH + 1) for sign in (1, -1))
#: A shift must mend this many positions. One value that moved in constant data would mend two.
LEAST_EVIDENCE = 3
