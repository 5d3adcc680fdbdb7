"""What every layer shares: errors, settings, locations, ids, tables and progress."""
