"""Pages for people to look at. Each is one HTML file that needs no network."""
