"""Heavy models of other kinds than the suite's, on which bayesjax was not tuned."""

CASES: dict = {}
