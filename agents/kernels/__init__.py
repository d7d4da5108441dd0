"""The three implementations of `model.network.Kernels`, and the choice between them."""
