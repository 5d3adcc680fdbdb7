"""From stored vectors and a clinical table to a registered model."""
