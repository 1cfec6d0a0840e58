"""The search stage: it reads each site's inputs, tries candidates and stores the winners."""
