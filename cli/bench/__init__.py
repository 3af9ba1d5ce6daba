"""`smalti bench`: kernels under Smalti, timed beside their peers."""
