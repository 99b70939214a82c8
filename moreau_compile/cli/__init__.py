"""The command line: arguments in, exit status out. A command imports JAX only once it runs."""
