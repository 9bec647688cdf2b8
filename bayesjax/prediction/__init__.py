"""Prediction: run a posterior's model forwards, so that new arguments mean what the fitted did.

A model is a function of all its rows at once, and may compute anything from them. So a prediction
rests on experiments: `changes` lays out training rows and new rows together, `probes` runs the
model on each layout at two draws, and `planning` and `new_rows` compare the results to find a
simulation that leaves the training rows as they were fitted. `drawing` then runs that one.
"""
