"""A record of what the device was asked to do."""
