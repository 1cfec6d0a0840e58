"""From users' files to numbered chunks of token ids."""
