"""From sites and terms to a density that algorithms can run, rewritten for speed."""
