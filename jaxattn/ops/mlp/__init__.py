"""`mlp`: its checks, its forward and backward passes, and the products that those are made of."""
