"""Keeping apart what each rank would own as a process."""
