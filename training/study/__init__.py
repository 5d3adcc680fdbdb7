"""A study: one file that says what to embed and what to tune."""
