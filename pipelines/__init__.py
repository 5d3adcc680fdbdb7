"""From slide files to stored vectors."""
