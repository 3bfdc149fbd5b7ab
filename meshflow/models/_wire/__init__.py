"""What the models that speak HTTP have in common."""
