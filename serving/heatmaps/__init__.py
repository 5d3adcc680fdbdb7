"""Where on a slide a model finds its evidence."""
