"""What `torch.cuda` has beyond the device module that both identities share."""
