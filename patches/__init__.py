"""Everything that reaches into vLLM. It wraps at run time and edits no installed file."""
