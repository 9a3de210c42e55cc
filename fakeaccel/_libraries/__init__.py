"""All that fakeaccel knows of libraries other than torch."""
