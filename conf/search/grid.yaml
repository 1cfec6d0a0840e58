mode: grid
