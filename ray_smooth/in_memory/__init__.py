"""`smooth_module`: the same plan, search and gate for a torch module, without Ray or files."""
