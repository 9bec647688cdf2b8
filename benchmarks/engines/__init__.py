"""One module per library under test, each with a class `Engine(problem, **options)`.

A `benchmarks.worker.Worker` imports one of them in a process of its own and times its methods.
Construction stands for having the model and data in hand, and is not part of any fit's time.
A module imports only its own library, so peers may live in another Python environment.
"""

CHAINS = 4
DRAWS = 1000
