"""Ray actors: thin shells around plain functions. Nothing else imports Ray."""
