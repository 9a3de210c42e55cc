"""In-process ranks: who runs when, and why nobody can. It knows nothing of process groups."""
