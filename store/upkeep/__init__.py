"""Looking after a store: status, checks, tags, clean-up and purging."""
