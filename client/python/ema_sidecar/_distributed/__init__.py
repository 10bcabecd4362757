"""What the ranks of a ``torch.distributed`` job do together."""
