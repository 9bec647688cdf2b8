"""From a NumPyro model and its data to checked sites and terms."""
