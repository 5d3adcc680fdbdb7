"""The job that turns slides into stored vectors."""
