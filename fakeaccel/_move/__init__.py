"""`--fakeaccel-move`: what test code makes goes on the device, and the package under test gets no help."""
