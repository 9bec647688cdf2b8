"""What users get back: modes, fits, diagnostics and tables."""
