"""The passes that take tile IR to loop nests for a CPU, one a file."""
