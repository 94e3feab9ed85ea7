"""How nodes are got, and what is found on them."""
