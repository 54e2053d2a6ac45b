"""Looks for inputs that show a fault: `driver` runs the search, and the other files make its trials."""
