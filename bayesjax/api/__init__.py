"""The public functions: wiring, defaults and messages."""
