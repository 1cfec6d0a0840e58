mode: solve
