"""The pytest plugin, and the class that describes the fake to the harness."""
