"""The public functions: their signatures, their checks of options and their documentation."""
