"""Where work runs: on Ray, or in processes of its own."""
