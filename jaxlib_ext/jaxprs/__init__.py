"""What the kernel compiler and the partitioner must agree on about jaxprs."""
