"""A trained model, and scoring patients with it."""
