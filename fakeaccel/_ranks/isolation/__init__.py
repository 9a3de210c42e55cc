"""Keeping apart what each rank would own as a process. Importing a module here registers its patches."""
