"""What a test is written with, and how one is run."""
