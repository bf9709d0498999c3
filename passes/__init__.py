"""The passes that lower a kernel, one to a file. `pipeline` lists them."""
