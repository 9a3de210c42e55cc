"""`--nproc`: what a script needs from a process of its own, beyond what `spawn` gives every rank."""
