"""The three papers' protocols, with our figures beside the published ones."""
