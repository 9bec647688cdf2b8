"""Each method from start to finish: it takes a `Target`, runs algorithms and checks the answer."""
