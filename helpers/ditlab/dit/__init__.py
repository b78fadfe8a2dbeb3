"""The DiT: building, loading, labelling and sampling it. `ditlab` exports the public names."""
