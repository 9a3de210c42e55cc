"""The collective backend, for ranks in this process or in several."""
