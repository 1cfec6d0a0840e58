"""The backward walk, which finds what an error costs at each token and at each output."""
