"""PyTorch modules as ordinary operations. Only the forward pass is read; gradients are our own."""
