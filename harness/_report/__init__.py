"""The results of a run, in each format. Nothing here imports torch."""
