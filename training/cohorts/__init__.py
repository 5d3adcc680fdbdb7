"""From a clinical table to labelled patients, and from those to their slides in the store."""
